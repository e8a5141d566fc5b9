"""The number formats of quantised weights, on matrices [..., B, A] that are contracted over A."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep._common import checks
from jax_ep._common.quantization import E4M3, SMALLEST_SCALE

_BYTE = jnp.dtype(jnp.uint8)
# Halfway between E2M1's magnitudes, which are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_E2M1_STEPS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    block: tuple[int, int]  # The outputs and the inputs that share a scale.
    per_byte: int
    scale_dtypes: tuple[jnp.dtype, ...]
    to_scales: Callable[[jax.Array], jax.Array]  # From each block's largest magnitude.
    to_codes: Callable[[jax.Array], jax.Array]
    from_codes: Callable[[jax.Array], jax.Array]

    @property
    def dtype(self) -> jnp.dtype:
        return E4M3 if self.per_byte == 1 else _BYTE

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the values and the scales of matrices of this shape."""
        (*rest, b, a), (height, width) = shape, self.block
        return (*rest, b, a // self.per_byte), (*rest, -(-b // height), -(-a // width))

    def encode(self, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        blocks = self._blocks(w.astype(jnp.float32))
        # As an integer, NaN is above infinity. A mask of each value would be a pass of its own.
        bits = jax.lax.bitcast_convert_type(jnp.abs(blocks), jnp.int32).max(-1).max(-2)
        largest = jax.lax.bitcast_convert_type(bits, jnp.float32)
        scales = self.to_scales(jnp.where(largest < jnp.inf, largest, jnp.nan))
        factors = _factors(scales)
        scaled = jnp.where(jnp.isnan(factors), 0, blocks / factors)
        codes = self.to_codes(_matrices(scaled, w.shape))
        if self.per_byte == 2:
            pairs = codes.reshape(*codes.shape[:-1], codes.shape[-1] // 2, 2)
            codes = pairs[..., 0] | pairs[..., 1] << 4
        return codes, scales

    def decode(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        """In float32."""
        if self.per_byte == 2:
            shifts = np.array([0, 4], np.uint8)[(None,) * codes.ndim]
            codes = jax.lax.collapse(codes[..., None] >> shifts & 15, -2)
        return _matrices(self._blocks(self.from_codes(codes)) * _factors(scales), codes.shape)

    def check_length(self, inputs: int) -> None:
        if self.per_byte == 2 and inputs % self.block[1]:
            raise ValueError(
                f"expected a contracted length that is a multiple of {self.block[1]} for "
                f'"{self.name}", found {inputs}. Use "fp8", which takes any.'
            )

    def check(self, name: str, values: Any, scales: Any) -> None:
        found = [str(getattr(array, "dtype", type(array).__name__)) for array in (values, scales)]
        if found[0] != self.dtype.name or found[1] not in map(str, self.scale_dtypes):
            raise TypeError(
                f'expected {name} in "{self.name}" to have values of {self.dtype} and scales of '
                f"{' or '.join(map(str, self.scale_dtypes))}, found {found[0]} and {found[1]}. "
                "Leave quantised weights out of any cast."
            )
        *rest, b, a = (1, 1, *values.shape)[-max(values.ndim, 2) :]
        self.check_length(a * self.per_byte)
        if scales.shape != (wanted := self.shapes((*rest, b, a * self.per_byte))[1]):
            raise ValueError(
                f"expected {name} to have scales of shape {wanted}, one for each block of "
                f"{self.block} weights in values of {values.shape}, found {scales.shape}. Put the "
                "contracted axis last in both, and split them between blocks only."
            )

    def _blocks(self, w: jax.Array) -> jax.Array:
        """[..., B / height, height, A / width, width], padded with zeros."""
        (*rest, b, a), (height, width) = w.shape, self.block
        padded = jnp.pad(w, [(0, 0)] * len(rest) + [(0, -b % height), (0, -a % width)])
        return padded.reshape(*rest, -(-b // height), height, -(-a // width), width)


def _matrices(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    whole = jax.lax.collapse(jax.lax.collapse(blocks, -2), -3, -1)
    return whole[..., : shape[-2], : shape[-1]]


def _factors(scales: jax.Array) -> jax.Array:
    """In float32, with the axes of `_blocks`."""
    if scales.dtype == _BYTE:
        power = jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
        scales = jnp.where(scales == 255, jnp.nan, power)
    return scales.astype(jnp.float32)[..., None, :, None]


def _fp8_scales(largest: jax.Array) -> jax.Array:
    return jnp.maximum(largest / 448, SMALLEST_SCALE)


def _int4_scales(largest: jax.Array) -> jax.Array:
    # Rounded by hand, since XLA may skip a cast to bfloat16 and back.
    scales = jax.lax.reduce_precision(jnp.maximum(largest / 7.5, SMALLEST_SCALE), 8, 7)
    return scales.astype(jnp.bfloat16)


def _mxfp4_scales(largest: jax.Array) -> jax.Array:
    """The least power of two that clips nothing, so 6 = 1.5·2² times it is at least `largest`."""
    bits = jax.lax.bitcast_convert_type(jnp.maximum(largest, SMALLEST_SCALE), jnp.uint32)
    return jnp.where(jnp.isnan(largest), 255, (bits + 0x3FFFFF >> 23) - 2).astype(_BYTE)


def _to_e2m1(x: jax.Array) -> jax.Array:
    # A tie goes to the even code.
    past = [jnp.abs(x) >= s if i % 2 else jnp.abs(x) > s for i, s in enumerate(_E2M1_STEPS)]
    return sum((p.astype(_BYTE) for p in past), jnp.signbit(x).astype(_BYTE) << 3)


def _from_e2m1(codes: jax.Array) -> jax.Array:
    """By arithmetic, since not every device has the dtype."""
    code = (codes & 7).astype(jnp.float32)
    magnitude = jnp.maximum(code / 2, jnp.maximum(code - 2, 2 * code - 8))
    return jnp.where(codes < 8, magnitude, -magnitude)


def _to_int4(x: jax.Array) -> jax.Array:
    return (jnp.clip(jnp.round(x), -8, 7) + 8).astype(_BYTE)


def _from_int4(codes: jax.Array) -> jax.Array:
    return codes.astype(jnp.float32) - 8


def _to_e4m3(x: jax.Array) -> jax.Array:
    return x.astype(E4M3)


def _from_e4m3(codes: jax.Array) -> jax.Array:
    return codes.astype(jnp.float32)


_FLOATS = tuple(checks.ROW_DTYPES)
FP8 = Format("fp8", (128, 128), 1, _FLOATS, _fp8_scales, _to_e4m3, _from_e4m3)
MXFP4 = Format("mxfp4", (1, 32), 2, (_BYTE,), _mxfp4_scales, _to_e2m1, _from_e2m1)
INT4 = Format("int4", (1, 32), 2, _FLOATS, _int4_scales, _to_int4, _from_int4)


def named(name: Any) -> Format:
    for kind in FP8, MXFP4, INT4:
        if kind.name == name:
            return kind
    raise ValueError(
        f'expected the format "fp8", "mxfp4" or "int4", found {name!r}. Pass one of these.'
    )
