"""Turns quantised weights in shared memory into bfloat16 in registers, where `wgmma` takes them.

A thread holds two neighbours in every eight columns, of two rows that are eight apart. The values
are those of `QuantizedWeights.dequantize` bit for bit, but for `MXFP4_SHORTFALL`.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_ep._experts.kernels.sm90.problem import DEPTH, Ref

# Without tiling, which would need rows of whole lines.
SWIZZLE = (plgpu.SwizzleTransform(128),)
WIDTH = 64  # Rows of `wgmma`'s left operand, which are a result's columns.
LINE = 128  # bytes
GROUP = 32  # 4-bit weights that share a scale
# MXFP4 comes out too small by this factor, which spares every weight a multiplication. Only scales
# beyond 2^±60 can tell: they give zero, or a result that is not finite.
MXFP4_SHORTFALL = 2.0**64
_REGISTERS = DEPTH // 4

# Each gives `pair`, from two codes in the low four bits of its halves, and `scale` in both halves.
_PAIRS = {
    # Under the exponent of 128, a code counts in ones.
    "int4": "lop3.b32 pair, pair, 0x000f000f, 0x43004300, 0xea; mov.b32 constant, 0x43084308;"
    "sub.rn.bf16x2 pair, pair, constant;",
    # The sign goes to the top, and the rest to where it means 2^-126 times its value.
    "mxfp4": "and.b32 pair, pair, 0x000f000f; mul.lo.u32 pair, pair, 0x1040;"
    "and.b32 pair, pair, 0x81c081c0;",
}
# Turns the two exponents in `scales` into bfloat16.
_MXFP4_SCALES = (
    "prmt.b32 scales, scales, 0, 0x4140; shl.b32 scales, scales, 7;"
    "mov.b32 constant, 0x5e805e80; mul.rn.bf16x2 scales, scales, constant;"  # 2^(126 - 64)
    # The exponent 255 stands for NaN, and has given infinity.
    "mov.b32 constant, 0; fma.rn.bf16x2 scales, scales, constant, scales;"
)


def weights(format: str, line: Ref, skip: int, scales: Ref, block: jax.Array) -> jax.Array:
    """[64, 64], from `skip` columns into a swizzled buffer of 64 rows of 128 bytes.

    `block` is the first column's scale: an index into each row of `scales`.
    """
    count = _REGISTERS  # The results are the first operands.
    text = [
        ".reg .b32 lane, row, at, from, pair, constant; mov.u32 at, %tid.x; and.b32 lane, at, 3;",
        "bfe.u32 row, at, 5, 2; bfe.u32 at, at, 2, 3; mad.lo.u32 row, row, 16, at;",
        f"mad.lo.u32 at, at, 16, ${count}; mad.lo.u32 at, row, 128, at;",
        f"mad.lo.u32 from, ${count + 2}, {scales.dtype.itemsize}, ${count + 1};",
        *(_fp8(skip) if format == "fp8" else _nibbles(format, skip, scales)),
    ]
    types = (
        plgpu.RefType(SWIZZLE),
        plgpu.RefType(),
        plgpu.Layout.WG_SPLAT(()),
    )
    result = plgpu.ShapeDtypeStruct((WIDTH, DEPTH), jnp.bfloat16, layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def emit(_: Any, line: Any, scales: Any, block: Any) -> Any:
        word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get([2], ir.BF16Type.get())
        addresses = [llvm.ptrtoint(word, utils.memref_ptr(ref)) for ref in (line, scales)]
        words: Any = llvm.inline_asm(
            llvm.StructType.get_literal([word] * count),
            [*addresses, block.registers.item()],
            "{" + " ".join(text) + "}",
            "=&r," * count + "r,r,r,~{memory}",
            has_side_effects=True,
        )
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((WIDTH, DEPTH)), object)
        for i in range(count):
            registers.flat[i] = llvm.bitcast(pair, llvm.extractvalue(word, words, [i]))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return emit(line, scales, block)


def _fp8(skip: int) -> Iterator[str]:
    yield ".reg .b16 codes, a, b; .reg .f32 scale, low, high; ld.shared.f32 scale, [from];"
    yield "mad.lo.u32 at, lane, 2, at;"
    for register in range(_REGISTERS):
        eighth, lower = divmod(register, 2)
        yield f"xor.b32 from, at, {skip + eighth // 2 * 16};"
        yield f"ld.shared.b16 codes, [from + {eighth % 2 * 8 + lower * 1024}];"
        yield "cvt.rn.f16x2.e4m3x2 pair, codes; mov.b32 {a, b}, pair;"
        yield "cvt.f32.f16 low, a; cvt.f32.f16 high, b;"
        yield "mul.rn.f32 low, low, scale; mul.rn.f32 high, high, scale;"
        yield f"cvt.rn.bf16x2.f32 ${register}, high, low;"


def _nibbles(format: str, skip: int, scales: Ref) -> Iterator[str]:
    size = scales.dtype.itemsize
    pitch = scales.shape[1] * size
    yield ".reg .b32 scales, scale, there, word<4>; .reg .b16 half<2>;"
    yield "or.b32 lane, lane, 0x4440;"
    yield f"mad.lo.u32 from, row, {pitch}, from;"
    for lower in range(2):
        yield f"ld.shared.u{16 * size} scales, [from + {8 * pitch * lower}];"
        if format == "mxfp4":
            yield _MXFP4_SCALES
        yield "mov.b32 {half0, half1}, scales;"
        for group in range(2):
            yield f"mov.b32 scale, {{half{group}, half{group}}};"
            yield f"xor.b32 there, at, {(skip // GROUP + group) * 16};"
            yield f"ld.shared.v4.b32 {{word0, word1, word2, word3}}, [there + {lower * 1024}];"
            for i in range(4):
                # This thread's byte of the word, and then its high nibble in the upper half.
                yield f"prmt.b32 pair, word{i}, 0, lane; mul.lo.u32 pair, pair, 0x1001;"
                yield _PAIRS[format]
                yield f"mul.rn.bf16x2 ${2 * (4 * group + i) + lower}, pair, scale;"
