"""Bazel 7's own packages load a few rules from repositories that it would download.

The C++ rules among them are built into Bazel, and no target here uses the others.
"""

def _forwarding(ctx):
    rules = ["def %s(**a):\n    native.%s(**a)\n" % (rule, rule) for rule in ctx.attr.native_rules]
    rules += ["def %s(**a):\n    pass\n" % rule for rule in ctx.attr.unused_rules]
    ctx.file(ctx.attr.file, "".join(rules))
    ctx.file(ctx.path(ctx.attr.file).dirname.get_child("BUILD"), "")

_repository = repository_rule(
    _forwarding,
    attrs = {
        "file": attr.string(),
        "native_rules": attr.string_list(),
        "unused_rules": attr.string_list(),
    },
)

def builtin_rules():
    _repository(
        name = "rules_cc",
        file = "cc/defs.bzl",
        native_rules = ["cc_library", "cc_toolchain", "cc_toolchain_suite"],
    )
    _repository(name = "rules_python", file = "python/defs.bzl", unused_rules = ["py_binary", "py_test"])
    _repository(name = "bazel_skylib", file = "bzl_library.bzl", unused_rules = ["bzl_library"])
