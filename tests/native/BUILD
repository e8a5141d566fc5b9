load("//bazel:options.bzl", "COPTS")

[
    cc_test(
        name = "round_trip_%s_test" % platform,
        size = "small",
        srcs = [
            "require.h",
            "round_trip.cc",
        ],
        copts = COPTS,
        tags = tags,
        deps = ["//csrc:" + platform],
    )
    for platform, tags in [
        ("host", []),
        ("cuda", ["gpu"]),
    ]
]
