"""The CUDA toolkit and Python's packages, as they are installed on this machine."""

def _run(ctx, command, fix):
    done = ctx.execute(command, timeout = 120)
    if done.return_code:
        fail("%s failed: %s\n%s" % (command[0], done.stderr.strip(), fix))
    return done.stdout + done.stderr

def _program(ctx, variable, default):
    name = ctx.getenv(variable) or default
    found = ctx.path(name) if "/" in name else ctx.which(name)
    if not found or not found.exists:
        fail("Expected %s, found none. Put it on PATH, or set %s." % (name, variable))
    return found

def _first(ctx, folders, name):
    for folder in folders:
        if ctx.path(folder + "/" + name).exists:
            return folder
    fail("Expected %s in one of %s, found none. Install the whole CUDA toolkit." % (name, folders))

_CUDA_BUILD = """
cc_library(
    name = "runtime",
    srcs = ["libcudart_static.a"],
    hdrs = glob(["include/**/*.h", "include/**/*.hpp"]),
    includes = ["include"],
    linkopts = ["-ldl", "-lrt", "-pthread"],
    visibility = ["//visibility:public"],
)
"""

def _cuda(ctx):
    nvcc = _program(ctx, "CUDACXX", "nvcc")

    # nvcc may be a link or a script, and toolkits differ in layout, so it is asked for its folders.
    steps = _run(ctx, [nvcc, "--dryrun", "-x", "cu", "/dev/null"], "Set CUDACXX to a working nvcc.")
    words = steps.replace('"', " ").split(" ")
    includes, libraries = [[w[2:] for w in words if w.startswith(flag)] for flag in ("-I", "-L")]
    ctx.symlink(_first(ctx, includes, "cuda_runtime_api.h"), "include")
    archive = "libcudart_static.a"
    ctx.symlink(_first(ctx, libraries, archive) + "/" + archive, archive)

    given = ctx.getenv("JAX_EP_CUDA_ARCHS") or "90"
    archs = given.replace(".", "").split(",")
    if not all([arch.isdigit() and int(arch) >= 80 for arch in archs]):
        fail("Expected JAX_EP_CUDA_ARCHS to list compute capabilities from 80 up, such as 80,90, " +
             "found %r." % given)
    settings = {"NVCC": str(nvcc), "ARCHS": sorted([int(arch) for arch in archs])}
    ctx.file("settings.bzl", "".join(["%s = %r\n" % item for item in settings.items()]))
    ctx.file("BUILD", _CUDA_BUILD)

_HEADERS_BUILD = """
cc_library(
    name = "headers",
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _headers(ctx):
    python = _program(ctx, "PYTHON", "python3")
    fix = 'Set PYTHON to an interpreter that has pybind11 and "jaxlib==0.10.2".'
    ctx.symlink(_run(ctx, [python, "-c", ctx.attr.code], fix).splitlines()[0], "include")
    ctx.file("BUILD", _HEADERS_BUILD)

_cuda_repository = repository_rule(_cuda, local = True)
_headers_repository = repository_rule(_headers, attrs = {"code": attr.string()}, local = True)

def jax_ep_repositories():
    """Each is looked for only when a target needs it."""
    _cuda_repository(name = "jax_ep_cuda")
    for name, code in {
        "python": "import sysconfig; print(sysconfig.get_path('include'))",
        "pybind11": "import pybind11; print(pybind11.get_include())",
        "jaxlib": "import jaxlib; print(list(jaxlib.__path__)[0] + '/include')",
    }.items():
        _headers_repository(name = "jax_ep_" + name, code = code)
