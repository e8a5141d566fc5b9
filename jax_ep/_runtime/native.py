"""Loads the compiled kernels, on first use."""

import ctypes
import functools
import importlib.util
import pathlib
import sys
from typing import Any

import jax

from jax_ep._runtime import ordering

INTERFACE_VERSION = 3
PLATFORM = "cuda"
# Ends the name of a target that XLA does not capture in command buffers.
UNCAPTURED = "_uncaptured"
_REINSTALL = "reinstall jax-ep with nvcc on PATH"


_WITH_NVSHMEM = 'install it with JAX_EP_NVSHMEM=13 pip install ".[nvshmem13]", or 12 for CUDA 12'


class KernelsUnavailable(RuntimeError):
    """The cuda backend cannot be used. The message says why, and what to do."""


def load() -> Any:
    return load_module("_jax_ep_cuda")


@functools.cache
def load_nvshmem() -> Any:
    """The kernels again, built with the transport between nodes."""
    if importlib.util.find_spec("_jax_ep_nvshmem") is None:
        raise KernelsUnavailable(f"jax-ep was built without NVSHMEM; {_WITH_NVSHMEM}")
    nvshmem_version()
    return load_module("_jax_ep_nvshmem")


@functools.cache
def nvshmem_version() -> tuple[int, ...]:
    """Loads NVSHMEM's host library, since NVIDIA's wheel is not on the loader's path."""
    name = "libnvshmem_host.so.3"
    in_wheels = (pathlib.Path(folder, "nvidia/nvshmem/lib", name) for folder in sys.path)
    try:
        library = ctypes.CDLL(str(next((path for path in in_wheels if path.exists()), name)))
    except OSError as error:
        raise KernelsUnavailable(f"NVSHMEM does not load ({error}); {_WITH_NVSHMEM}") from None
    parts = [ctypes.c_int() for _ in range(3)]
    library.nvshmemx_vendor_get_version_info(*map(ctypes.byref, parts))
    return tuple(part.value for part in parts)


@functools.cache
def load_module(name: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        raise KernelsUnavailable(
            f"jax-ep was installed without its kernels; {_REINSTALL}"
        ) from None
    except ImportError as error:
        raise KernelsUnavailable(f"the kernels do not load ({error}); {_REINSTALL}") from None
    if module.INTERFACE_VERSION != INTERFACE_VERSION:
        raise KernelsUnavailable(f"{module.__file__} is of another jax-ep version; {_REINSTALL}")
    platform = {"cuda": "CUDA"}.get(module.PLATFORM, module.PLATFORM)
    for target, stages in _targets(module.handlers()).items():
        jax.ffi.register_ffi_target(target, stages, platform=platform)
    return module


def _targets(handlers: dict[str, Any]) -> dict[str, Any]:
    if ordering.command_buffers_keep_order():
        return handlers
    # Here and not in the lowering, so that it holds for programs exported elsewhere too.
    return {name: handlers[name.removesuffix(UNCAPTURED) + UNCAPTURED] for name in handlers}
