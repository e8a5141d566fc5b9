"""Every use of a private part of JAX.

What dispatch and combine can do without is imported where it is used, so that its renaming in JAX
cannot break them.
"""

import functools
from typing import Any

from jax._src import distributed
from jax._src.ad_checkpoint import name_p
from jax._src.core import NamedAxisEffect
from jax._src.dispatch import apply_primitive
from jax.interpreters import ad

__all__ = ["NamedAxisEffect", "apply_primitive", "distributed_client"]

# JAX has no transpose for checkpoint_name, an identity, so linear_transpose would refuse the ops.
ad.primitive_transposes.setdefault(name_p, lambda ct, x, *, name: [ct])


def distributed_client() -> Any:
    """The key-value store of `jax.distributed`, or None before it is initialised."""
    return distributed.global_state.client


def without_vma_check() -> Any:
    """A context in which tracing does not track which manual axes a value varies over."""
    from jax._src.config import _check_vma

    return _check_vma(False)


def binding_axes(sizes: dict[Any, int]) -> Any:
    """A context that binds axis names. JAX traces a custom_vjp's rules after their vmap ends."""
    from jax._src.core import extend_axis_env_nd

    return extend_axis_env_nd(list(sizes.items()))


@functools.cache
def mend_nested_shard_map() -> None:
    """Lets JAX differentiate a shard_map within another.

    JAX splits the inner map's residuals over every axis that they vary over, the outer map's too,
    and then fails to lower that. So this changes no program that ran before.
    """
    from jax._src.core import ShapedArray

    original = ShapedArray.nospec

    def nospec(self: Any, mesh: Any, *rest: Any, **named: Any) -> Any:
        spec = original(self, mesh, *rest, **named)
        if not mesh.manual_axes or not spec.partitions:
            return spec
        (names,) = spec.partitions
        names = names if isinstance(names, tuple) else (names,)
        own = tuple(name for name in names if name not in mesh.manual_axes)
        return spec.update(partitions=(own,) if own else ())

    ShapedArray.nospec = nospec  # type: ignore[method-assign]
