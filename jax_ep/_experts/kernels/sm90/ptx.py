"""What Pallas lacks on Hopper: a gather, its barriers, and an atomic counter.

One warp runs each of these, but for `signal_blocks` and `await_signal`.
"""

from typing import Any

import jax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_ep._experts.kernels.sm90 import memory
from jax_ep._experts.kernels.sm90.problem import BLOCK, DEPTH, STRIPE, Ref

# From JAX 0.12 on, a kernel's input has to be declared as only read.
_INPUT: Any = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def gather(
    source: Ref, index: Ref, run: jax.Array, column: jax.Array, target: Ref, lines: int
) -> None:
    """Starts `target[r] = source[index[run, r], column:]`, for 64 rows; zeros for an index of -1.

    Bulk copies cannot gather, so this uses `cp.async`. Eight threads copy a row's 128 bytes, and
    each thread serves 16 rows. `target` is part of a buffer that is `lines` times as wide. The
    next 128 bytes are fetched too, since memory is slow at scattered reads as short as this.
    """
    size = source.dtype.itemsize
    pitch = size * source.shape[1]
    text = [
        ".reg .b32 piece, group, at, start, to; .reg .b64 base, from;",
        ".reg .v4 .b32 rows<4>; .reg .pred none;",
        "mov.u32 at, %laneid; and.b32 piece, at, 7; shr.u32 group, at, 3;",
        "mad.lo.u32 at, $2, 256, $1; mad.lo.u32 at, group, 64, at;",
        *(f"ld.shared.v4.b32 rows{i}, [at + {16 * i}];" for i in range(4)),
        f"mad.lo.u32 to, piece, {16 // size}, $3; mad.wide.u32 base, to, {size}, $0;",
        f"mad.lo.u32 start, group, {_offset(16, lines)}, $4; mad.lo.u32 start, piece, 16, start;",
    ]
    for i in range(16):
        row, offset = f"rows{i // 4}.{'xyzw'[i % 4]}", _offset(i, lines)
        text += [
            f"setp.lt.s32 none, {row}, 0; mad.wide.s32 from, {row}, {pitch}, base;",
            # The swizzle: a row's piece p lies at p ^ (row % 8).
            f"xor.b32 to, start, {i % STRIPE * 16};",
            f"cp.async.cg.shared.global.L2::256B [to + {offset}], [from], 16, none;",
        ]
    _run(" ".join(text), "lrrrr", source, index, run, column, target, swizzled=4, an_input=0)


def keep_rows(block: Ref, low: jax.Array, high: jax.Array) -> None:
    """Sets the rows of a swizzled buffer outside [low, high) to zero."""
    lines = block.shape[1] // DEPTH
    text = [
        ".reg .b32 line, at, kept, row; .reg .pred p, used; mov.u32 at, %laneid;",
        f"shr.u32 line, at, 3; setp.lt.u32 used, line, {lines}; sub.u32 kept, $2, $1;",
        "and.b32 at, at, 7; mad.lo.u32 at, at, 16, $0; mad.lo.u32 at, line, 1024, at;",
    ]
    for row in range(block.shape[0]):
        text += [
            f"sub.u32 row, {row}, $1; setp.ge.and.u32 p, row, kept, used;",
            f"@p st.shared.v4.b32 [at + {_offset(row, lines)}], {{0, 0, 0, 0}};",
        ]
    text.append("fence.proxy.async.shared::cta;")
    _run(" ".join(text), "rrr", block, low, high, swizzled=0)


def open_signals(signals: Ref, arrivals: int) -> None:
    """Signals are barriers for the instructions here, which cannot be given Pallas' own."""
    init = [
        f"mbarrier.init.shared.b64 [$0 + {8 * i}], {arrivals};" for i in range(signals.shape[0])
    ]
    _run(" ".join(init), "r", signals)


def signal(signals: Ref, index: jax.Array) -> None:
    """Arrives once all gathers that have started are done."""
    _on_signal("cp.async.mbarrier.arrive.noinc.shared.b64 [at];", signals, index)


def signal_blocks(signals: Ref, index: jax.Array, blocks: int) -> None:
    """Arrives once for the warp, in each block of its cluster."""
    text = [
        f".reg .b32 lane; .reg .pred p; mov.u32 lane, %laneid; setp.lt.u32 p, lane, {blocks};",
        f"and.b32 lane, lane, {blocks - 1}; mapa.shared::cluster.u32 at, at, lane;",
        "@p mbarrier.arrive.shared::cluster.b64 _, [at];",
    ]
    _on_signal(" ".join(text), signals, index)


def await_signal(signals: Ref, index: jax.Array, parity: jax.Array) -> None:
    text = ".reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [at], $2; @!p bra again;"
    _on_signal(text, signals, index, parity)


def claim(counter: Ref, numbers: Ref, slot: jax.Array) -> None:
    """Does `numbers[slot] = counter++`."""
    text = [
        ".reg .b32 number, at; .reg .pred first; mov.u32 at, %laneid; setp.eq.u32 first, at, 0;",
        "@first atom.relaxed.gpu.global.add.u32 number, [$0], 1; bar.warp.sync -1;",
        "mad.lo.u32 at, $2, 4, $1; @first st.shared.u32 [at], number; bar.warp.sync -1;",
    ]
    _run(" ".join(text), "lrr", counter, numbers, slot)


def pass_on(numbers: Ref, signals: Ref, slot: jax.Array, parity: jax.Array) -> None:
    """Gives the second block of a pair the first one's `numbers[slot]`."""
    text = [
        ".reg .b32 who, block, number, at, signal; .reg .pred first, p;",
        "mov.u32 who, %laneid; mov.u32 block, %cluster_ctarank; or.b32 who, who, block;",
        "setp.eq.u32 first, who, 0; mad.lo.u32 at, $2, 4, $0; mad.lo.u32 signal, $2, 8, $1;",
        "@first ld.shared.u32 number, [at];",
        "mapa.shared::cluster.u32 at, at, 1; @first st.shared::cluster.u32 [at], number;",
        "mapa.shared::cluster.u32 at, signal, 1;",
        "@first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [at];",
        "setp.eq.u32 p, block, 0; again:",
        "@!p mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [signal], $3;",
        "@!p bra again; bar.warp.sync -1;",
    ]
    _run(" ".join(text), "rrrr", numbers, signals, slot, parity)


def _offset(row: int, lines: int) -> int:
    """Of a row's first line of 128 bytes. A stripe of rows holds each of its lines in turn."""
    return (row // STRIPE * lines * STRIPE + row % STRIPE) * 128


def _on_signal(text: str, signals: Ref, *scalars: jax.Array) -> None:
    text = ".reg .b32 at; mad.lo.u32 at, $1, 8, $0;" + text
    _run(text, "r" * (1 + len(scalars)), signals, *scalars)


def _run(
    text: str, kinds: str, *operands: Any, swizzled: int | None = None, an_input: int | None = None
) -> None:
    """Each operand is an int32 scalar or a shared buffer (kind "r"), or a global one ("l")."""
    scalar = plgpu.Layout.WG_SPLAT(())
    types = [scalar if isinstance(x, jax.Array) else plgpu.RefType() for x in operands]
    if swizzled is not None:
        types[swizzled] = plgpu.RefType(memory.swizzle(BLOCK, operands[swizzled].dtype))
    if an_input is not None:
        types[an_input] = plgpu.RefType(**_INPUT)

    def register(operand: Any, kind: str) -> Any:
        if not isinstance(operand, ir.Value):
            return operand.registers.item()
        address = ir.IntegerType.get_signless(64 if kind == "l" else 32)
        return llvm.ptrtoint(address, utils.memref_ptr(operand))

    @plgpu.inline_mgpu(arg_types=tuple(types))
    def emit(_: Any, *values: Any) -> None:
        registers, constraints = list(map(register, values, kinds)), ",".join([*kinds, "~{memory}"])
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, registers, "{" + text + "}", constraints, has_side_effects=True)

    emit(*operands)
