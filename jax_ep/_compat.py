"""Every use of a private part of JAX."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import distributed
from jax._src.ad_checkpoint import name_p
from jax._src.config import _check_vma
from jax._src.core import NamedAxisEffect
from jax._src.dispatch import apply_primitive
from jax.experimental import compute_on
from jax.interpreters import ad

__all__ = ["NamedAxisEffect", "apply_primitive", "distributed_client"]

# JAX has no transpose for checkpoint_name, an identity, so linear_transpose would refuse the ops.
ad.primitive_transposes.setdefault(name_p, lambda ct, x, *, name: [ct])


def distributed_client() -> Any:
    """The key-value store of `jax.distributed`, or None before it is initialised."""
    return distributed.global_state.client


def without_vma_check() -> Any:
    """A context in which tracing does not track which manual axes a value varies over."""
    return _check_vma(False)


def on_stream(stream: int, function: Callable[..., Any]) -> Any:
    """Makes a function an asynchronous call on one of XLA's extra GPU streams."""
    # JAX 0.10 has this form under another name.
    wrap = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return wrap(
        function, compute_type=f"gpu_stream:{stream}", out_memory_spaces=jax.memory.Space.Device
    )
