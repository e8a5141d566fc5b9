"""Compiles .cu files to objects, which a cc_library takes as its srcs."""

load("@jax_ep_cuda//:settings.bzl", "ARCHS", "NVCC")

def _nvcc_objects(ctx):
    # Machine code for each, and PTX of the newest for GPUs that come later.
    codes = [(arch, "sm") for arch in ARCHS] + [(ARCHS[-1], "compute")]
    flags = ["-gencode=arch=compute_%d,code=%s_%d" % (arch, kind, arch) for arch, kind in codes]
    flags += ["-std=c++20", "-O3", "-DNDEBUG", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    flags.append("-I" + (ctx.label.workspace_root or "."))
    objects = []
    for source in ctx.files.srcs:
        objects.append(ctx.actions.declare_file(source.basename + ".pic.o"))
        ctx.actions.run(
            executable = NVCC,
            arguments = flags + ["-c", source.path, "-o", objects[-1].path],
            inputs = [source] + ctx.files.hdrs,
            outputs = objects[-1:],
            mnemonic = "Nvcc",
            use_default_shell_env = True,  # nvcc finds the host compiler on PATH.
        )
    return DefaultInfo(files = depset(objects))

nvcc_objects = rule(
    _nvcc_objects,
    attrs = {
        "srcs": attr.label_list(allow_files = [".cu"]),
        "hdrs": attr.label_list(allow_files = [".h"]),
    },
)
