"""How well a placement balances a recorded routing: `python -m jax_ep.bench.loads FILE`."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jax_ep import Group, Placement
from jax_ep.bench import _output, _plot, _routing
from jax_ep.bench._routing import InputError

__all__: list[str] = []

# The planner gets one sample of the loads for each run of this many tokens.
_SAMPLE_TOKENS = 128


class _Trial(NamedTuple):
    """Each rank's rows over the mean, on tokens that the planner did not see."""

    before: np.ndarray
    after: np.ndarray


def _trial(seen: np.ndarray, unseen: np.ndarray, plan: Callable, route: Callable) -> _Trial:
    placement = plan([run for ids in seen for run in _runs(ids)])
    ranks, width = placement.experts.shape
    slots = unseen.shape[-1]
    tokens = unseen.reshape(-1, slots)
    ids = np.pad(tokens, ((0, -len(tokens) % ranks), (0, 0)), constant_values=-1)
    if not (ids >= 0).any():
        raise InputError("expected tokens in both halves of the recording, found one all masked.")
    replicas = np.asarray(route(placement, ids.reshape(ranks, -1, slots)))
    rows = (
        np.bincount(found[found >= 0] // per_rank, minlength=ranks)
        for found, per_rank in ((ids, width - placement.spare), (replicas, width))
    )
    return _Trial(*(counts / counts.mean() for counts in rows))


def _runs(ids: np.ndarray) -> list[np.ndarray]:
    return np.array_split(ids, max(1, len(ids) // _SAMPLE_TOKENS))


def _measure(args: argparse.Namespace) -> list[tuple[_Trial, list[_Trial]]]:
    """For each layer: the trial on later tokens, and those on other ranks' tokens."""
    layers = np.stack([layer.expert_ids for layer in _routing.load(args.routing)])
    sources, tokens = layers.shape[1:3]
    if min(sources, tokens) < 2:
        raise InputError(
            f"expected 2 or more ranks and tokens to split, found {sources} and {tokens}."
        )
    ranks, largest = args.ranks or sources, int(layers.max())
    experts = args.experts or largest + 1
    if experts <= largest:
        raise InputError(f"expected --experts above the largest id, {largest}, found {experts}.")

    def plan(runs: list[np.ndarray]) -> Placement:
        loads = np.stack([np.bincount(run[run >= 0], minlength=experts) for run in runs])
        nodes = np.arange(ranks) // (args.node_size or ranks)
        return Placement.plan(loads, ranks, spare=args.spare, nodes=nodes)

    with Group.local(ranks, "ep", backend="xla") as group:
        on_rank = functools.partial(Placement.route, group=group)
        route = jax.jit(jax.vmap(on_rank, (None, 0), axis_name="ep"))
        trial = functools.partial(_trial, plan=plan, route=route)
        return [
            (
                trial(ids[:, : tokens // 2], ids[:, tokens // 2 :]),
                [trial(*np.split(np.roll(ids, i, 0), [sources // 2])) for i in range(sources)],
            )
            for ids in layers
        ]


def _record(later: _Trial, others: list[_Trial]) -> _output.Record:
    before, after = np.max(others, axis=2).T
    return {
        "later_before": later.before.max(),
        "later_after": later.after.max(),
        "others_before": before.mean(),
        "others_after": after.mean(),
        "others_after_worst": after.max(),
    }


def _table(layers: list[_output.Record]) -> str:
    lines = [
        "The fullest rank's rows over the mean, on tokens that the planner did not see.",
        "",
        "| Layer | Later tokens: before | After | Other texts: before | After | After, at worst |",
        "|---|---|---|---|---|---|",
    ]
    for layer, figures in enumerate(layers):
        lines.append(f"| {layer} | " + " | ".join(f"{x:.2f}" for x in figures.values()) + " |")
    return "\n".join(lines)


def _draw(trials: list[_Trial], path: str) -> None:
    columns = min(len(trials), 4)
    rows = -(-len(trials) // columns)
    figure = _plot.figure(max(3.2 * columns, 5), 0.5 + 2.8 * rows)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for layer, (panel, trial) in enumerate(zip(panels, trials, strict=False)):
        ranks = np.arange(len(trial.before))
        panel.bar(ranks - 0.2, trial.before, 0.4, color="0.7", label="experts in order")
        panel.bar(ranks + 0.2, trial.after, 0.4, color="C0", label="planned")
        panel.axhline(1, color="black", linewidth=0.6)
        panel.set_title(f"Layer {layer}: {trial.before.max():.2f} → {trial.after.max():.2f}")
        panel.set(xlabel="rank", xticks=ranks[:: -(-len(ranks) // 8)])
    for panel in panels[len(trials) :]:
        panel.remove()
    figure.supylabel("rows over the mean", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    _plot.save(figure, path)


def _main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ep.bench.loads",
        description="Plans on half of a recorded routing, and counts each rank's rows on the rest.",
    )
    add = parser.add_argument
    add("routing", help="an .npz with expert_ids and weights, both [layers, ranks, tokens, slots]")
    add("--ranks", type=int, help="default: as recorded")
    add("--experts", type=int, help="default: the largest id plus 1")
    add("--spare", type=int, default=1, help="spare replicas per rank (default: 1)")
    add("--node-size", type=int, help="ranks per node (default: all)")
    add("--plot", metavar="FILE", help="draws the loads on later tokens; needs matplotlib")
    _output.add_flag(parser)
    args = parser.parse_args(argv)
    for name, least in (("ranks", 1), ("experts", 1), ("spare", 0), ("node_size", 1)):
        if (value := getattr(args, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be {least} or more, found {value}.")
    if not Path(args.routing).exists():
        parser.error(f"there is no file {args.routing!r}. Pass a recorded routing.")
    try:
        results = _measure(args)
        layers, output = [_record(*result) for result in results], _output.Output(args)
        output.show(_table(layers))
        output.finish({"routing": args.routing, "spare": args.spare, "layers": layers})
        if args.plot is not None:
            _draw([later for later, _ in results], args.plot)
    except (InputError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    _main()
