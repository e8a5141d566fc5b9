"""Gives a rank its share of the tokens, as flat arrays, and puts the results together again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._common import axes
from jax_ep._common.axes import Axes


def run(
    function: Callable[[Sequence[jax.Array]], tuple[Any, Any]],
    tokens: Sequence[jax.Array],
    *,
    replicated: Axes,
    sequence: Axes,
    tensor: Axes,
) -> tuple[Any, Any]:
    """Runs a function of [T, N] arrays on one rank's [..., N] tokens.

    Ranks along `replicated` hold the same tokens, and share them out. Ranks along `tensor` each
    give a part of the sum for all their tokens, which they gather if they are along `sequence` too.
    """
    shape = tokens[0].shape[:-1]
    if replicated:
        rank, ranks = jax.lax.axis_index(replicated), jax.lax.axis_size(replicated)
        tokens = [split(array, ranks)[rank] for array in tokens]
    else:
        tokens = [split(array, 1)[0] for array in tokens]
    count = len(tokens[0])
    if sequence:
        # They stay varying by type, so that their gradient is a reduce-scatter too.
        tokens = jax.lax.all_gather(axes.vary(tokens, sequence), sequence, tiled=True)
    results, stats = function(tokens)
    (y, *others), tree = jax.tree.flatten(results)
    if sequence:
        y = jax.lax.psum_scatter(axes.vary(y, sequence), sequence, tiled=True)
        start = jax.lax.axis_index(sequence) * count
        others = [jax.lax.dynamic_slice_in_dim(array, start, count) for array in others]
        stats = jax.tree.map(lambda value: _agreed(value, sequence), stats)
    y = axes.total(y, [axis for axis in tensor if axis not in sequence])
    results = jax.tree.unflatten(tree, [y, *others])
    if replicated:
        to = "invarying" if axes.is_checked(replicated[0]) else "varying"
        results = jax.lax.all_gather(results, replicated, to=to)
    return joined(results, shape), stats


def _agreed(value: jax.Array, over: Axes) -> jax.Array:
    """A value that is the same on these ranks, typed so."""
    reduce = jax.lax.pmean if jnp.issubdtype(value.dtype, jnp.inexact) else jax.lax.pmax
    return reduce(axes.vary(value, over), over)


def padding(tokens: jax.Array) -> int:
    """What a masked token holds."""
    return -1 if jnp.issubdtype(tokens.dtype, jnp.integer) else 0


def split(tokens: jax.Array, count: int) -> jax.Array:
    """[..., N] -> [count, T, N], padded with masked tokens."""
    total, width = math.prod(tokens.shape[:-1]), tokens.shape[-1]
    each = -(-total // count)
    widths = (0, count * each - total), (0, 0)
    padded = jnp.pad(tokens.reshape(total, width), widths, constant_values=padding(tokens))
    return padded.reshape(count, each, width)


def joined(shares: Any, shape: tuple[int, ...]) -> Any:
    def join(array: jax.Array) -> jax.Array:
        width = array.shape[-1]
        return array.reshape(-1, width)[: math.prod(shape)].reshape(*shape, width)

    return jax.tree.map(join, shares)
