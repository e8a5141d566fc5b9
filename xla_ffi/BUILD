load("//bazel:options.bzl", "COPTS")

package(default_visibility = ["//visibility:public"])

# The XLA FFI handlers, without Python.
cc_library(
    name = "handlers",
    srcs = glob(
        ["*.cc"],
        exclude = ["module.cc"],
    ),
    hdrs = glob(["*.h"]),
    copts = COPTS,
    linkstatic = True,
    deps = [
        "//csrc:cuda",
        "@jax_ep_jaxlib//:headers",
    ],
)

# With this on Python's path, jax_ep has its kernels.
cc_binary(
    name = "_jax_ep_cuda.so",
    srcs = ["module.cc"],
    copts = COPTS,
    # Keeps the static CUDA runtime's symbols from meeting those of JAX's.
    linkopts = ["-Wl,--exclude-libs,ALL"],
    linkshared = True,
    local_defines = ["JAX_EP_MODULE=_jax_ep_cuda"],
    deps = [
        ":handlers",
        "@jax_ep_pybind11//:headers",
        "@jax_ep_python//:headers",
    ],
)
