"""Tells Flax how a parameter is split, so that `nnx.get_partition_spec` does not replicate it."""

import functools
from typing import Any

import flax.nnx.spmd
import jax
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
    Flax would then split the layers where the experts should be, or fail to take the axis away.
    """
    original, remove = flax.nnx.spmd.get_var_pspec, flax.nnx.spmd.remove_axis

    def remove_axis(tree: Any, index: int, transform_metadata: Any) -> Any:
        for variable in filter(_is_ours, jax.tree.leaves(tree, _is_ours)):
            spec = list(variable.get_metadata("out_sharding"))
            if len(spec) <= len(variable.shape):  # The value has lost the axis already.
                spec.insert(index, transform_metadata.get(flax.nnx.PARTITION_NAME))
                variable.set_metadata(out_sharding=tuple(spec))
        return remove(tree, index, transform_metadata)

    def get_var_pspec(variable: Any) -> Any:
        spec, shape = original(variable), getattr(variable, "shape", None)
        if spec is None or shape is None or not _is_ours(variable):
            return spec
        # An optimiser's factored statistics have their parameter's metadata, but fewer axes.
        return P(*[None] * (len(shape) - len(spec)), *spec) if len(shape) >= len(spec) else P()

    flax.nnx.spmd.get_var_pspec = get_var_pspec  # type: ignore[assignment]
    flax.nnx.spmd.remove_axis = remove_axis


def _is_ours(node: Any) -> bool:
    metadata = node.get_metadata() if isinstance(node, flax.nnx.Variable) else {}
    return metadata.get("linen_meta_type") is _Unboxed
