"""The compiler's options, as in CMakeLists.txt."""

COPTS = ["-std=c++20", "-fno-strict-aliasing", "-fvisibility=hidden"]
