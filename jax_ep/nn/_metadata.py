"""Tells Flax how a parameter is split, so that `nnx.get_partition_spec` does not replicate it."""

import functools
from typing import Any

import flax.nnx.spmd
from jax.sharding import PartitionSpec as P

from jax_ep._common import axes


class _Unboxed:
    """Linen wraps a variable that has metadata in a box of this type. It stays a bare array."""

    @staticmethod
    def from_nnx_metadata(fields: dict[str, Any]) -> Any:
        return fields["value"]


def describing(spec: P) -> dict[str, Any]:
    """The metadata of a variable that is stored with `spec`, which has an entry for each axis."""
    if not axes.named_in(spec):
        return {}
    _align_stacks()
    # It is created split already, also where Flax could not do that, as outside `jax.set_mesh`.
    return {"out_sharding": tuple(spec), "eager_sharding": False, "linen_meta_type": _Unboxed}


@functools.cache
def _align_stacks() -> None:
    """Makes Flax match these variables' specs, and no others', to their last axes.

    `nnx.vmap` without `transform_metadata` adds an axis to a value but not to its metadata, and
    Flax would then split the layers where the experts should be.
    """
    original = flax.nnx.spmd.get_var_pspec

    def get_var_pspec(variable: Any) -> Any:
        spec, shape = original(variable), getattr(variable, "shape", None)
        if (
            spec is None
            or shape is None
            or variable.get_metadata().get("linen_meta_type") is not _Unboxed
        ):
            return spec
        # An optimiser's factored statistics have their parameter's metadata, but fewer axes.
        return P(*[None] * (len(shape) - len(spec)), *spec) if len(shape) >= len(spec) else P()

    flax.nnx.spmd.get_var_pspec = get_var_pspec  # type: ignore[assignment]
