"""FP8 tokens: e4m3 values, with one float32 scale for each 128 columns."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_ep._common import checks

BLOCK = 128
E4M3 = jnp.dtype(jnp.float8_e4m3fn)
# For a block of zeros. Devices flush subnormal numbers, and the inverse must be finite.
SMALLEST_SCALE = 2.0**-120


@dataclasses.dataclass(frozen=True, kw_only=True)
class FP8:
    """Asks a dispatch to send its (first) array as FP8.

    The array crosses as e4m3, with a float32 scale for each block of 128 columns (the last may be
    shorter), and counts as two of a call's six arrays. `Quantized` tokens are sent bit for bit
    without this option; with `FP8()` they arrive in their carrier's dtype, or in bfloat16.

    A value comes back within `2**-4` of its magnitude plus `2**-17` of its block's largest, before
    it is rounded to x's dtype. Magnitudes below `2**-126` may come back as zero. A block with a NaN
    or an infinity comes back as all NaN. Gradients pass straight through, unquantised.

    Attributes:
      dequantize: True gives rows in x's dtype; False gives `Quantized` rows, for an FP8 matmul.
      power_of_two: whether scales are rounded up to powers of two.
    """

    dequantize: bool = True
    power_of_two: bool = False

    def __post_init__(self) -> None:
        checks.flag("dequantize", self.dequantize)
        checks.flag("power_of_two", self.power_of_two)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Tokens or rows in FP8. Column c of row n is `values[n, c] * scales[n, c // 128]`.

    Attributes:
      values: float8_e4m3fn[N, H].
      scales: float32[N, ceil(H / 128)].
      carrier: [N, H] in bfloat16, float16 or float32, or None. A cotangent of `values` would be
        e4m3 itself, so gradients go through this array instead. Its value is never read; a
        dispatch returns zeros, which XLA does not store unless they leave the program.
    """

    values: jax.Array
    scales: jax.Array
    carrier: jax.Array | None = None

    def dequantize(self) -> jax.Array:
        """[N, H] in the carrier's dtype, with its gradient; in bfloat16 if there is none."""
        values, scales = jax.lax.stop_gradient((self.values, self.scales))
        if self.carrier is None:
            return dequantize(values, scales, jnp.dtype(jnp.bfloat16))
        return _with_tangent_of(dequantize(values, scales, self.carrier.dtype), self.carrier)


@jax.custom_jvp
def _with_tangent_of(value: jax.Array, carrier: jax.Array) -> jax.Array:
    return value


_with_tangent_of.defjvp(lambda primals, tangents: (_with_tangent_of(*primals), tangents[1]))


def blocks_of(hidden: int) -> int:
    return -(-hidden // BLOCK)


def quantize(x: jax.Array, power_of_two: bool) -> tuple[jax.Array, jax.Array]:
    """Values and scales. csrc/kernels/fp8.h does the same."""
    tokens, hidden = x.shape
    blocks = blocks_of(hidden)
    padded = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, blocks * BLOCK - hidden)))
    padded = padded.reshape(tokens, blocks, BLOCK)
    scales = jnp.maximum(jnp.abs(padded).max(axis=2) * (1 / 448), SMALLEST_SCALE)
    finite = jnp.isfinite(padded).all(axis=2)
    if power_of_two:
        bits = (jax.lax.bitcast_convert_type(scales, jnp.int32) + 0x7FFFFF) & ~0x7FFFFF
        scales = jax.lax.bitcast_convert_type(bits, jnp.float32)
        # Larger magnitudes would round up to more than the dtype holds.
        limit = 0.9375 * 2.0 ** jnp.finfo(x.dtype).maxexp
        padded = jnp.clip(padded, -limit, limit)
    scales = jnp.where(finite, scales, jnp.nan)
    values = (padded * (1 / scales)[:, :, None]).astype(E4M3)
    return values.reshape(tokens, blocks * BLOCK)[:, :hidden], scales


def dequantize(values: jax.Array, scales: jax.Array, dtype: jnp.dtype) -> jax.Array:
    per_column = jnp.repeat(scales, BLOCK, axis=-1)[..., : values.shape[-1]]
    return (values.astype(jnp.float32) * per_column).astype(dtype)
