"""Times grouped_matmul and its two gradients on one device: python -m jax_ep.bench.matmul.

Group sizes are those of uniform routing, so they are unequal and unaligned. The batched dense
product has the same number of rows in equal groups. Every grouped result is checked.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ep
from jax_ep._experts.select import compute_capability
from jax_ep.bench._timing import sample

_PASSES = ("forward", "rows' gradient", "weights' gradient")
_DENSE = "batched dense"
_ROOM = 8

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


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m jax_ep.bench.matmul", description=__doc__)
    numbers = {
        "groups": (32, "experts of each rank, L"),
        "rows": (32768, "real rows of each rank"),
        "capacity": (None, "rows with the tail, N (default: no tail)"),
        "inner": (7168, "the width of a row, A"),
        "columns": (2048, "the width of the result, B"),
        "ranks": (1, "ranks under vmap"),
    }
    for name, (default, text) in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=text)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rivals", nargs="*", choices=_RIVALS, help="default: those that fit")
    flags = parser.parse_args(argv)
    for name in numbers:
        if (value := getattr(flags, name)) is not None and value < 1:
            parser.error(f"--{name} must be positive, found {value}.")
    if flags.rows % flags.groups:
        parser.error(f"--rows must be a multiple of --groups {flags.groups}, found {flags.rows}.")
    if flags.capacity and flags.capacity < flags.rows:
        parser.error(f"--capacity must be at least --rows {flags.rows}, found {flags.capacity}.")
    if flags.rivals is None:
        tiled = not any(x % 128 for x in (flags.inner, flags.columns, flags.capacity or flags.rows))
        hopper = compute_capability() == 9 and flags.dtype != "float32" and tiled
        flags.rivals = [*_RIVALS][0 if hopper else 1 :] if flags.ranks == 1 else []
    return flags


def main(argv: list[str] | None = None) -> None:
    flags = _parse(argv)
    rows, w, cotangent, sizes = operands = _operands(flags)
    real = rows[:, : flags.rows], w, cotangent[:, : flags.rows], sizes
    operations = 2 * flags.ranks * flags.rows * flags.inner * flags.columns
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {flags.dtype}: rows {rows.shape} "
        f"with {flags.rows} real, w {w.shape}\nms, TFLOP/s and share of the dense rate\n"
        + " " * 16
        + "".join(f"{name:>25}" for name in _PASSES)
    )
    ours = functools.partial(jax_ep.grouped_matmul, zero_tail=False)
    contenders = {_DENSE: _passes(_dense), "grouped_matmul": _passes(ours)}
    contenders |= {name: _RIVALS[name]() for name in flags.rivals}
    seconds: dict[str, list[float]] = {}
    for name, passes in contenders.items():
        inputs = real if name == _DENSE else operands
        seconds[name] = [_seconds(name, which, f, inputs) for which, f in enumerate(passes)]
        cells = [
            f"{own * 1e3:12.3f}{operations / own / 1e12:7.1f}{dense / own:6.0%}"
            for own, dense in zip(seconds[name], seconds[_DENSE], strict=True)
        ]
        print(f"{name:16}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
