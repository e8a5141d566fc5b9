"""Weights that stay in 8 or 4 bits, laid out as checkpoints store them and as kernels read them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from jax_ep._common import axes, checks
from jax_ep._experts import formats


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """Frozen weights in 8 or 4 bits, in place of an array of floats. A pytree.

    Both arrays have that array's axes, but with the contracted one, of length A, moved to the end:
    `[L, A, B]` is held as `[L, B, A]`, and a `w_in` of `[L, H, 2, F]` as `[L, 2, F, H]`. A weight
    is its value times its block's scale. Of two values in a byte, the low nibble comes first.

    | `format` | `values` | `scales` |
    |---|---|---|
    | `"fp8"` | float8_e4m3fn [..., B, A] | floats [..., ⌈B/128⌉, ⌈A/128⌉] |
    | `"mxfp4"` | uint8 [..., B, A/2], E2M1 | uint8 [..., B, A/32], for 2^(scale - 127) |
    | `"int4"` | uint8 [..., B, A/2], for nibble - 8 | floats [..., B, A/32] |

    Attributes:
      axis: where the array of floats has the contracted axis: -2, or -3 for a `w_in`.
    """

    values: Any
    scales: Any
    format: str = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(default=-2, metadata={"static": True})

    @classmethod
    def quantize(cls, w: ArrayLike, format: str, axis: int = -2) -> QuantizedWeights:
        """Rounds to the nearest value. A block with a NaN or an infinity becomes all NaN.

        A weight moves by at most 1/28 of its block's largest magnitude in `"fp8"`, 1/5 in `"mxfp4"`
        and 1/14 in `"int4"`. The 4-bit formats need A to be a multiple of 32. On a GPU, large
        weights compile sooner outside `jit`.
        """
        w, kind = jnp.asarray(w), formats.named(format)
        if w.dtype not in checks.ROW_DTYPES:
            raise TypeError(
                f"expected weights in bfloat16, float16 or float32 to quantise, found {w.dtype}. "
                "If they are quantised already, pass them with their scales to QuantizedWeights."
            )
        _check_axis(axis, w.ndim)
        kind.check_length(w.shape[axis])
        w = jax.lax.stop_gradient(w)  # Within a jit, this makes a tracer of a constant too.
        traced = isinstance(w, jax.core.Tracer)
        # On a GPU, XLA would tune its kernels for many seconds on a large layer, to run them once.
        options = None if traced else {"xla_gpu_autotune_level": 0}
        held = jax.jit(_quantize, static_argnums=(1, 2), compiler_options=options)(w, kind, axis)
        if traced or not isinstance(own := w.sharding, NamedSharding):
            return held
        specs = held._specs(axes.padded(own.spec, w.ndim), own.mesh)
        return jax.device_put(held, jax.tree.map(lambda spec: own.update(spec=spec), specs))

    @classmethod
    def _outline(cls, shape: tuple[int, ...], format: str, axis: int) -> QuantizedWeights:
        """With `ShapeDtypeStruct`s, for floats of this shape."""
        kind, others = formats.named(format), list(shape)
        inputs = others.pop(axis)
        values, scales = kind.shapes((*others, inputs))
        array = jax.ShapeDtypeStruct
        return cls(array(values, kind.dtype), array(scales, kind.scale_dtypes[0]), format, axis)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The array of floats that this stands for. No gradient reaches values or scales."""
        self._check("QuantizedWeights")
        # As leaves, since in a module they are in variables.
        return _dequantize(*jax.tree.leaves(self), self.format, self.axis, jnp.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array of floats."""
        *others, last = self.values.shape
        others.insert(len(others) + 1 + self.axis, last * formats.named(self.format).per_byte)
        return tuple(others)

    @property
    def ndim(self) -> int:
        return self.values.ndim

    def _check(self, name: str, axis: int | None = None) -> None:
        """Not on construction, since JAX also makes trees of specs and of other things."""
        kind = formats.named(self.format)
        kind.check(name, self.values, self.scales)
        _check_axis(self.axis, self.ndim)
        if axis not in (None, self.axis):
            raise ValueError(
                f"expected {name} to be quantised along its inputs, axis {axis}, found axis "
                f"{self.axis}. Pass axis={axis} to QuantizedWeights."
            )

    def _check_split(self, name: str, spec: P, mesh: Any) -> None:
        """Ranks that compute with a part of the weights must have whole blocks of them."""
        entries = axes.entries(spec)
        for axis, size in zip((-1, self.axis), formats.named(self.format).block, strict=True):
            if (ranks := _ranks(entries[axis], mesh)) > 1 and self.shape[axis] % (ranks * size):
                raise ValueError(
                    f'expected {name} to be split between the blocks of "{self.format}", which are '
                    f"{size} long, found {self.shape[axis]} over {ranks} ranks. Use fewer ranks "
                    f"along {entries[axis]}, or weights in floats."
                )

    def _specs(self, spec: P, mesh: Any) -> QuantizedWeights:
        """From a spec that ends with the floats' last axis, as `_check_split` takes it too.

        An axis of the matrices stays whole if the ranks do not divide it.
        """
        entries = axes.entries(spec)
        entries.append(entries.pop(self.axis))

        def of(array: Any) -> P:
            matrix = zip(entries[-2:], array.shape[-2:], strict=True)
            even = [() if size % _ranks(entry, mesh) else entry for entry, size in matrix]
            return P(*(entry or None for entry in entries[:-2] + even))

        return dataclasses.replace(self, values=of(self.values), scales=of(self.scales))


def is_quantized(node: Any) -> bool:
    return isinstance(node, QuantizedWeights)


def check_floats(name: str, array: Any) -> None:
    dtype = getattr(array, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise TypeError(
            f"expected {name} to be an array of bfloat16, float16, float32 or float64, found "
            f"{type(array).__name__ if dtype is None else dtype}. A cast would leave out the "
            "scales of quantised values: give an expert's matrix as jax_ep.QuantizedWeights, and "
            "dequantise anything else."
        )


def _on_each(function: Callable[[QuantizedWeights], Any], tree: Any) -> Any:
    return jax.tree.map(lambda w: function(w) if is_quantized(w) else w, tree, is_leaf=is_quantized)


def frozen(tree: Any) -> Any:
    """So that no sum of gradients is ever made for FP8 values or for scales."""
    return _on_each(jax.lax.stop_gradient, tree)


def as_floats(tree: Any, dtype: DTypeLike, after: jax.Array | None = None) -> Any:
    """Dequantises what is quantised. With `after`, XLA cannot keep an earlier copy instead."""
    if after is not None:
        tree = _on_each(lambda w: jax.lax.optimization_barrier((w, after))[0], tree)
    return _on_each(lambda w: w.dequantize(dtype), tree)


def product(matmul: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, w: Any) -> jax.Array:
    """`matmul(x, w)`. Quantised weights become floats for it, and again for its gradient."""
    if not is_quantized(w):
        return matmul(x, w)
    return jax.checkpoint(lambda x, w: matmul(x, w.dequantize(x.dtype)))(x, w)


def _ranks(entry: axes.Axes, mesh: Any) -> int:
    """Along axes that the caller has mapped over, an array is split already."""
    sizes = {} if mesh is None else mesh.shape
    return math.prod(sizes.get(axis, 1) for axis in entry if not axes.is_bound(axis))


def _check_axis(axis: Any, ndim: int) -> None:
    if axis not in (-2, -3) or ndim < -axis:
        raise ValueError(
            f"expected weights of shape [..., A, B] with axis=-2, or [..., H, 2, F] with axis=-3, "
            f"found {ndim} axes and axis={axis!r}. Name the contracted axis from the end."
        )


def _quantize(w: jax.Array, kind: formats.Format, axis: int) -> QuantizedWeights:
    def encode(w: jax.Array) -> QuantizedWeights:
        return QuantizedWeights(*kind.encode(jnp.moveaxis(w, axis, -1)), kind.name, axis)

    typed = jax.typeof(w).sharding
    specs = QuantizedWeights._outline(w.shape, kind.name, axis)._specs(typed.spec, typed.mesh)
    return _typed(encode, specs, w)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _dequantize(values: Any, scales: Any, format: str, axis: int, dtype: jnp.dtype) -> jax.Array:
    arrays = jax.lax.stop_gradient((values, scales))
    stored = _typed(formats.named(format).decode, jax.typeof(values).sharding.spec, *arrays)
    return jnp.moveaxis(stored.astype(dtype), -1, axis)


def _typed(function: Callable[..., Any], specs: Any, *arrays: jax.Array) -> Any:
    """JAX cannot tell the types of blocks that cut across the parts of an Explicit axis."""
    mesh = jax.typeof(arrays[0]).sharding.mesh
    if not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(
            *arrays
        )
