"""Keeps the first round's residuals, but for those that are only another form of the parameters.

Later rounds need the parameters themselves. A reshaped or cast one would be a second copy, which
`scan` stacks for every layer.
"""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

import jax

from jax_ep._common import compat


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    """Residuals, with None for each that `_derive` makes from the arrays."""

    _leaves: list[jax.Array | None]
    _tree: Any = dataclasses.field(metadata={"static": True})
    _derive: Callable[..., list[jax.Array]] = dataclasses.field(metadata={"static": True})

    def restore(self, arrays: list[jax.Array]) -> Any:
        derived = iter(self._derive(arrays))
        return self._tree.unflatten([next(derived) if a is None else a for a in self._leaves])


def save(
    function: Callable[..., Any], ids: jax.Array, arrays: list[Any], parameters: Container[int]
) -> tuple[Any, Saved]:
    """`function(ids, arrays)` gives results and residuals, and closes over no tracer."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(ids, arrays)
    outputs = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, ids, *arrays)
    results, residuals = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    leaves, tree = jax.tree.flatten(residuals)
    count = len(outputs)

    def part(wanted: Container[int]) -> tuple[Any, list[int]]:
        """The program of some residuals, and the arrays that it reads, with -1 for the ids."""
        used = [i in wanted for i in range(len(leaves) - count, len(leaves))]
        jaxpr, inputs = compat.dce_jaxpr(traced.jaxpr, used)
        return jaxpr, [i for i, read in enumerate(inputs, -1) if read]

    derived = [i for i in range(len(leaves)) if all(j in parameters for j in part([i])[1])]
    (jaxpr, read), consts = part(derived), traced.consts

    def derive(arrays: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, consts, *(arrays[i] for i in read))

    kept = [None if i in derived else leaf for i, leaf in enumerate(leaves)]
    return results, Saved(kept, tree, derive if derived else lambda _: [])
