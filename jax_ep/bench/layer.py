"""Checks and times the whole layer, forward plus backward, and gives its temporary memory."""

import argparse
import concurrent.futures
import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep import launch
from jax_ep.bench import _flags, _layers, _timing
from jax_ep.bench._case import Case
from jax_ep.bench._ranks import Ranks, smallest
from jax_ep.bench._routing import InputError
from jax_ep.models.families import MODELS

_RESULT_BYTES = 8 * 2**30  # of the calls that are queued at once


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ep.bench.layer", description=__doc__, allow_abbrev=False
    )
    add, positive = parser.add_argument, _flags._positive
    add("--model", nargs=1, choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    add("--hidden", type=positive, metavar="H", help="the hidden size")
    add("--experts", type=positive, metavar="E", help="the number of experts")
    add("--slots", type=positive, metavar="K", help="choices per token")
    add("--intermediate", type=positive, metavar="F", help="default: the model's, or H / 2")
    add("--shared", type=positive, metavar="F", help="adds a shared expert of this width")
    add("--tokens", nargs="+", type=positive, metavar="T", help="tokens per rank")
    add("--ranks", type=positive, metavar="R", help="default: one per device, or 8 on one device")
    add("--dtype", choices=_flags._DTYPES, default="bf16")
    add("--routing", default="uniform", metavar="uniform|skewed|FILE.npz")
    add("--layer", type=int, help="the layer of the routing file (default: 0)")
    add("--capacity-factor", type=float, metavar="C", help="default: the layer's")
    add(
        "--overlap",
        action="store_true",
        help="also times the layer with and without overlap=True, on the same SMs",
    )
    add("--sms", type=positive, metavar="N", help="those groups' sms")
    add("--trace", metavar="DIR", help="writes a profile of each row to DIR/NAME")
    return parser


def _compile(case: Case, ranks: Ranks, groups: Any, factor: float | None, inputs: Any) -> Any:
    layers = {
        "plain": _layers.plain(case, ranks),
        **{name: _layers.library(case, group, factor) for name, group in groups.items()},
        "worst": _layers.library(case, groups["layer"], math.inf),
        "dense": _layers.first_expert,
    }
    lowered = [ranks.jit(_layers.step(layer)).lower(*inputs) for layer in layers.values()]
    # Processes autotune together, so they must compile in one order.
    with concurrent.futures.ThreadPoolExecutor(None if jax.process_count() == 1 else 1) as pool:
        return dict(zip(layers, pool.map(lambda one: one.compile(), lowered), strict=True))


def _measure(
    args: argparse.Namespace, case: Case, ranks: Ranks, groups: Any, show: Callable[[str], None]
) -> bool:
    """Prints a case's table, and returns whether all results were right."""
    usual = MODELS[case.model].intermediate if case.model else max(case.hidden // 2, 1)
    width = args.intermediate or usual
    balanced = _layers.inputs(case, ranks, width, args.shared or 0)
    skewed = balanced[0], ranks.put(np.zeros_like(case.routing.expert_ids)), *balanced[2:]
    programs = _compile(case, ranks, groups, args.capacity_factor, balanced)
    loads = case.traffic.sum(0)
    show(
        f"\nR={case.ranks} T={case.tokens} H={case.hidden} E={case.experts} K={case.slots} "
        f"F={width} {case.dtype}; the fullest rank has {loads.max() / loads.mean():.2f}x the mean"
        f"\n{'':12}{'ms':>9}{'vs plain':>10}{'rounds':>8}{'error':>9}{'temp MiB':>10}"
    )
    memory = {name: p.memory_analysis().temp_size_in_bytes for name, p in programs.items()}
    room = max(1, _RESULT_BYTES // programs["plain"].memory_analysis().output_size_in_bytes)
    # Sums are rounded at other points, and a GPU multiplies float32 with ten bits by default.
    limit = 4 * max(float(jnp.finfo(case.dtype).eps), 2**-10)
    rows = [(name, name, balanced, "plain") for name in ("plain", *groups)]
    times, right = {}, True
    for label, name, inputs, reference in [*rows, ("total-skew", "layer", skewed, "dense")]:
        call = functools.partial(programs[name], *inputs)
        results, rounds = call()
        error = float(_layers.error(results, programs[reference](*inputs)[0]))
        del results
        times[label] = float(np.median(_timing.sample(call, room)))
        for group in groups.values():
            group.check()
        ratio = f"{times['plain'] / times[label]:.2f}x" if reference == "plain" else ""
        checked = "" if name == reference else f"{error:.1e}"
        show(
            f"{label:12}{times[label] * 1e3:9.2f}{ratio:>10}{ranks.get(rounds).max():8}"
            f"{checked:>9}{memory[name] / 2**20:10.0f}{'' if error <= limit else '  WRONG'}"
        )
        right &= error <= limit
        if args.trace:
            with jax.profiler.trace(f"{args.trace}/{label}"):
                for _ in range(3):
                    jax.block_until_ready(call())
    show(
        f"The layer needs {memory['layer'] / memory['worst']:.2f} of the temporary memory of one "
        f"with the worst case's capacity, {memory['worst'] / 2**20:.0f} MiB."
    )
    return right


def _run(args: argparse.Namespace) -> int:
    if args.capacity_factor is not None and not args.capacity_factor > 0:
        raise InputError(f"--capacity-factor must be above 0, found {args.capacity_factor}.")
    if args.sms and not args.overlap:
        raise InputError("--sms needs --overlap.")
    recorded = _flags.recording(args)
    launch.initialize()
    ranks = Ranks(_flags.rank_count(args, recorded))
    cases = _flags.cases(args, recorded, ranks.count)

    def show(text: str) -> None:
        if jax.process_index() == 0:
            print(text, flush=True)

    with contextlib.ExitStack() as stack:
        groups = {"layer": stack.enter_context(ranks.group())}
        if args.overlap:
            beside = stack.enter_context(ranks.group(overlap=True, sms=args.sms))
            sms = beside._heaps and beside._heaps.sms
            groups |= {"same-sms": stack.enter_context(ranks.group(sms=sms)), "overlap": beside}
        show(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {groups['layer']}")
        right = [_measure(args, case, ranks, groups, show) for case in cases]
    smallest(0)  # a barrier: no process may fail, and so end the job, before the report is out
    return 0 if all(right) else 1


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    try:
        return _run(parser.parse_args(argv))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
