"""Times grouped_matmul and its two gradients on one device: python -m jax_ep.bench.matmul.

Group sizes are those of uniform routing, so they are unequal and unaligned. The batched dense
product has the same number of rows in equal groups. Every grouped result is checked.
"""

import argparse
import functools
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

import jax_ep
from jax_ep._common.quantization import BLOCK, quantize
from jax_ep._experts import fp8_steps, select
from jax_ep.bench import _output
from jax_ep.bench._timing import sample
from jax_ep.models.families import MODELS

_PASSES = ("forward", "rows' gradient", "weights' gradient")
_DENSE = "batched dense"
_CELL = "{ms:12.3f}{tflop_per_s:7.1f}{share_of_dense:6.0%}"
_ROOM = 8
_RANKS, _TOKENS = 8, 4096
_USUAL_MODELS = ["deepseek-v3", "qwen3-30b", "qwen3-next", "granite"]
_NUMBERS = {
    "groups": (32, "experts of each rank, L"),
    "rows": (32768, "real rows of each rank"),
    "capacity": (None, "rows with the tail, N (default: no tail)"),
    "inner": (7168, "the width of a row, A"),
    "columns": (2048, "the width of the result, B"),
    "ranks": (1, "ranks under vmap"),
}

# Each takes one rank's (rows, w, cotangent, sizes).
_Passes = list[Callable[..., jax.Array]]


def _passes(product: Callable[..., jax.Array]) -> _Passes:
    def gradient(which: int, rows: Any, w: Any, cotangent: Any, sizes: Any) -> jax.Array:
        return jax.vjp(lambda *x: product(*x, sizes), rows, w)[1](cotangent)[which]

    def forward(rows: Any, w: Any, _: Any, sizes: Any) -> jax.Array:
        return product(rows, w, sizes)

    return [forward, functools.partial(gradient, 0), functools.partial(gradient, 1)]


def _dense(rows: jax.Array, w: jax.Array, _: jax.Array) -> jax.Array:
    return (rows.reshape(len(w), -1, rows.shape[1]) @ w).reshape(len(rows), -1)


def _pallas_examples() -> _Passes:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    tiles: Any = dict(block_m=128, block_n=128, block_k=64, max_concurrent_steps=5, grid_block_n=8)
    return [
        lambda rows, w, _, sizes: ragged_dot(rows, w, group_sizes=sizes, **tiles),
        lambda _, w, ct, sizes: ragged_dot(ct, w, group_sizes=sizes, transpose_rhs=True, **tiles),
        lambda rows, _, ct, sizes: transposed_ragged_dot(rows, ct, group_sizes=sizes, **tiles),
    ]


_RIVALS: dict[str, Callable[[], _Passes]] = {
    "ragged_dot_mgpu": _pallas_examples,
    # Last, since on a GPU it takes L times the memory of the rows, and may run out.
    "lax.ragged_dot": lambda: _passes(lax.ragged_dot),
}


@functools.partial(jax.jit, static_argnums=0)
def _error(which: int, found: Any, rows: Any, w: Any, cotangent: Any, sizes: Any) -> jax.Array:
    """The largest error of `found` times a vector, which needs no grouped product to predict."""
    probe = jnp.sign(jnp.cos(jnp.arange(found.shape[-1], dtype=jnp.float32) ** 1.5))
    ends = jnp.cumsum(sizes)
    row = jnp.arange(len(rows))[:, None]
    member = (row >= ends - sizes) & (row < ends)
    with jax.default_matmul_precision("highest"):
        if which == 2:
            expected = (member.T * (cotangent @ probe)) @ rows
        else:
            source, matrices = (cotangent, w.mT) if which else (rows, w)
            expected = (member * (source @ (matrices @ probe).T)).sum(1)
        difference = found @ probe - expected
    if which < 2:
        difference = jnp.where(member.any(1), difference, 0)
    return jnp.abs(difference).max() / jnp.abs(expected).max()


def _operands(flags: argparse.Namespace) -> tuple[jax.Array, ...]:
    def normal(key: jax.Array, *shape: int) -> jax.Array:
        return jax.random.normal(key, (flags.ranks, *shape), flags.dtype)

    capacity, shares = flags.capacity or flags.rows, np.full(flags.groups, 1 / flags.groups)
    sizes = np.random.default_rng(0).multinomial(flags.rows, shares, flags.ranks)
    keys = jax.random.split(jax.random.key(0), 3)
    return (
        normal(keys[0], capacity, flags.inner),
        normal(keys[1], flags.groups, flags.inner, flags.columns),
        normal(keys[2], capacity, flags.columns),
        jnp.asarray(sizes, jnp.int32),
    )


def _seconds(name: str, which: int, function: Callable[..., jax.Array], operands: Any) -> float:
    def one_rank(*args: jax.Array) -> jax.Array:  # The rivals are not made for vmap.
        return function(*(x[0] for x in args))[None]

    program = jax.jit(jax.vmap(function) if len(operands[0]) > 1 else one_rank)
    if name != _DENSE:
        error = jax.vmap(functools.partial(_error, which))(program(*operands), *operands).max()
        if not error < 2**-7:
            sys.exit(f"{name}, {_PASSES[which]}: wrong result, with a relative error of {error}.")
    return statistics.median(sample(lambda: program(*operands), _ROOM))


def _fp8_product(rows: jax.Array, w: jax.Array, sizes: jax.Array) -> Any:
    """The layer's FP8 product, and its operands as the kernel before it leaves them."""
    kernels = select.fused_kernels(export=False)
    alignment = kernels.ALIGNMENT if kernels else 1
    dtype, static = w.dtype, {"aligned": alignment > 1, "precision": None}
    padded = sizes + -sizes % alignment
    length = len(rows) + -len(rows) % alignment + len(w) * alignment
    rows = jnp.pad(rows, [(0, length - len(rows)), (0, 0)], "wrap")
    ends = jnp.repeat(jnp.cumsum(padded) - padded + sizes, padded, total_repeat_length=length)
    rows = jnp.where((jnp.arange(length) < ends)[:, None], rows, 0)
    arrays = fp8_steps.fp8_matrices(padded, w, transposed=False, **static)

    def product(sizes: jax.Array, values: jax.Array, scales: jax.Array, matrix: Any) -> jax.Array:
        operands = sizes, jax_ep.Quantized(values, scales.T), [matrix], None
        return fp8_steps.fp8_row_product(*operands, dtype=dtype, **static)[0]

    values, scales = quantize(rows, False)
    matrix = jax_ep.QuantizedWeights(arrays[0], arrays[1], "fp8")
    return Partial(product, padded, values, scales.T, matrix), (rows, w, None, padded)


def _fp8_seconds(rows: jax.Array, w: jax.Array, sizes: jax.Array) -> float:
    product, operands = jax.jit(_fp8_product)(rows, w, sizes)
    program = jax.jit(lambda product: product())
    if not (error := _error(0, program(product), *operands)) < 2**-3:
        sys.exit(f"fp8: wrong result, with a relative error of {error}.")
    return statistics.median(sample(lambda: program(product), _ROOM))


def _parse(argv: list[str] | None) -> tuple[argparse.Namespace, list[argparse.Namespace]]:
    """The flags, and each case's version of them with nothing left open."""
    parser = argparse.ArgumentParser("python -m jax_ep.bench.matmul", description=__doc__)
    parser.add_argument(
        "--model",
        nargs="+",
        choices=MODELS,
        metavar="NAME",
        help=f"both products of one of {_RANKS} ranks, with {_TOKENS} tokens each (default, if no "
        f"size is given: {', '.join(_USUAL_MODELS)})",
    )
    for name, (_, text) in _NUMBERS.items():
        parser.add_argument(f"--{name}", type=int, help=text)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rivals", nargs="*", choices=_RIVALS, help="default: those that fit")
    parser.add_argument("--fp8", action="store_true", help="also the forward product in FP8")
    _output.add_flag(parser)
    flags = parser.parse_args(argv)
    given = {name: value for name in _NUMBERS if (value := getattr(flags, name)) is not None}
    for name, value in given.items():
        if value < 1:
            parser.error(f"--{name} must be positive, found {value}.")
    models = flags.model or ([] if given else _USUAL_MODELS)
    defaults = {"name": None} | {name: default for name, (default, _) in _NUMBERS.items()}
    cases = [
        argparse.Namespace(**defaults | sizes | given, dtype=flags.dtype, fp8=flags.fp8)
        for sizes in [sizes for name in models for sizes in _products(name)] or [{}]
    ]
    for case in cases:
        if case.rows % case.groups:
            parser.error(f"--rows must be a multiple of --groups {case.groups}, found {case.rows}.")
        if case.capacity and case.capacity < case.rows:
            parser.error(f"--capacity must be at least --rows {case.rows}, found {case.capacity}.")
        tiled = not (case.inner % BLOCK or case.columns % BLOCK)
        if case.fp8 and not (tiled and case.ranks == 1 and case.dtype != "float32"):
            parser.error(
                f"--fp8 needs one rank, 16 bits and widths that {BLOCK} divides, found "
                f"{case.ranks}, {case.dtype}, {case.inner} and {case.columns}."
            )
    return flags, cases


def _products(name: str) -> list[_output.Record]:
    model = MODELS[name]
    groups, rows = -(-model.num_experts // _RANKS), _TOKENS * model.top_k
    rank = {"groups": groups, "rows": rows - rows % math.lcm(groups, 128)}
    up = model.intermediate * (2 if model.gated else 1)
    return [
        {"name": f"{name} up", **rank, "inner": model.width, "columns": up},
        {"name": f"{name} down", **rank, "inner": model.intermediate, "columns": model.width},
    ]


def _fitting_rivals(case: argparse.Namespace) -> list[str]:
    tiled = not any(x % 128 for x in (case.inner, case.columns, case.capacity or case.rows))
    hopper = select.compute_capability() == 9 and case.dtype != "float32" and tiled
    return [*_RIVALS][0 if hopper else 1 :] if case.ranks == 1 else []


def _measure(
    case: argparse.Namespace, rivals: list[str] | None, show: Callable[[str], None]
) -> _output.Record:
    rows, w, cotangent, sizes = operands = _operands(case)
    real = rows[:, : case.rows], w, cotangent[:, : case.rows], sizes
    teraflops = 2e-12 * case.ranks * case.rows * case.inner * case.columns
    show(
        f"\n{case.name or 'case'}: rows {rows.shape} with {case.rows} real, w {w.shape}\n{'':16}"
        + "".join(f"{name:>25}" for name in _PASSES)
    )
    ours = functools.partial(jax_ep.grouped_matmul, zero_tail=False)
    contenders = {_DENSE: _passes(_dense), "grouped_matmul": _passes(ours)}
    for name in _fitting_rivals(case) if rivals is None else rivals:
        contenders[name] = _RIVALS[name]()
    seconds: dict[str, list[float]] = {}
    results = []
    for name, passes in contenders.items():
        inputs = real if name == _DENSE else operands
        try:
            seconds[name] = [_seconds(name, which, f, inputs) for which, f in enumerate(passes)]
        except jax.errors.JaxRuntimeError as error:
            if name not in _RIVALS or "RESOURCE_EXHAUSTED" not in str(error):
                raise
            show(f"{name:16}{'out of memory':>25}")
            continue
        cells = [
            {"ms": own * 1e3, "tflop_per_s": teraflops / own, "share_of_dense": dense / own}
            for own, dense in zip(seconds[name], seconds[_DENSE], strict=True)
        ]
        results += [{"impl": name, "pass": p} | c for p, c in zip(_PASSES, cells, strict=True)]
        show(f"{name:16}" + "".join(map(_CELL.format_map, cells)))
    if case.fp8:
        if select.fused_kernels(False, "fp8") is None:
            select.warn_of_slow_fp8()
        own = _fp8_seconds(rows[0], w[0], sizes[0])
        cell = {"ms": own * 1e3, "tflop_per_s": teraflops / own}
        cell["share_of_dense"] = seconds[_DENSE][0] / own
        results.append({"impl": "fp8", "pass": _PASSES[0]} | cell)
        show(f"{'fp8':16}" + _CELL.format_map(cell))
    return {**vars(case), "results": results}


def main(argv: list[str] | None = None) -> None:
    flags, cases = _parse(argv)
    output, machine = _output.Output(flags), _output.machine()
    output.show(
        f"{machine['device']}, jax {machine['jax']}, {flags.dtype}: ms, TFLOP/s and share of the "
        "dense rate"
    )
    output.finish({**machine, "cases": [_measure(c, flags.rivals, output.show) for c in cases]})


if __name__ == "__main__":
    main()
