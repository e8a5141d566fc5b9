"""The grouped products as XLA's ragged dot, which TPUs have kernels for.

XLA does not say what becomes of the rows after the last group, so they are masked here.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def product(
    rows: jax.Array,
    w: jax.Array,
    sizes: jax.Array,
    *,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
    transposed: bool,
    zero_tail: bool,
) -> jax.Array:
    """Each group times its matrix, or the matrix's transpose."""

    def one(rows: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        out = _dot(rows, w, sizes, (1, 2 if transposed else 1), dtype, precision)
        return _without_tail(out, sizes) if zero_tail else out

    return _over_batch(one, rows, w, sizes)


def outer(
    left: jax.Array,
    right: jax.Array,
    sizes: jax.Array,
    *,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """`left.T @ right` over the rows of each group."""

    def one(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        # Both sides: a zero on one side would not cancel a NaN on the other.
        left, right = _without_tail(left, sizes), _without_tail(right, sizes)
        out = _dot(left, right, sizes, (0, 0), dtype, precision)
        return jnp.where(sizes[:, None, None] > 0, out, 0)

    return _over_batch(one, left, right, sizes)


def _over_batch(function: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    sizes = operands[-1]
    if sizes.ndim == 1:
        return function(*operands)

    def element(i: jax.Array) -> jax.Array:
        # The index is clamped, so an operand of length 1 is shared.
        taken = (lax.dynamic_index_in_dim(x, i, keepdims=False) for x in operands)
        return _over_batch(function, *taken)

    return lax.map(element, jnp.arange(len(sizes)))


def _without_tail(rows: jax.Array, sizes: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, 0)


def _dot(
    a: jax.Array,
    b: jax.Array,
    sizes: jax.Array,
    axes: tuple[int, int],
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """Contracts an axis of each. The groups divide a's rows."""
    numbers = lax.RaggedDotDimensionNumbers(
        ((axes[:1], axes[1:]), ((), ())), [0], [0] if b.ndim == 3 else []
    )
    common = jnp.promote_types(a.dtype, b.dtype)
    a, b, wide = a.astype(common), b.astype(common), jnp.promote_types(common, dtype)
    return lax.ragged_dot_general(a, b, sizes, numbers, precision, wide).astype(dtype)
