"""Makes one Markdown table, and one plot, of runs of `python -m jax_ep.bench --json`."""

import argparse
import json
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

from jax_ep.bench import _output, _plot
from jax_ep.bench._output import Record
from jax_ep.bench._routing import InputError

_OPS = ("dispatch", "combine")


class _Row(NamedTuple):
    label: str
    floor_us: float
    bound_us: dict[str, float]
    own_us: dict[str, float]
    plain_us: dict[str, float]


def _label(run: Record, case: Record) -> str:
    parts = [case["model"] or f"{case['hidden']}/{case['experts']}/{case['slots']}"]
    if run["routing"] != "uniform":
        parts.append("skewed" if run["routing"] == "skewed" else "recorded")
    parts.append(f"T={case['tokens']}")
    if run["processes"] > 1:
        parts.append(f"{run['processes']} processes")
    elif run["ranks"] != 8:
        parts.append(f"R={run['ranks']}")
    if run["sms"]:
        parts.append(f"{run['sms']} SMs")
    return ", ".join(parts)


def _medians(case: Record, impl: str) -> dict[str, float]:
    """With several modes, the last."""
    results = (r for r in case["results"] if r["impl"] == impl and r["status"] == "ok")
    return {result["op"]: result["median_us"] for result in results}


def _rows(path: str) -> list[_Row]:
    try:
        # The launcher puts the number of the process before each line.
        run = json.loads(pathlib.Path(path).read_bytes().removeprefix(b"[0] "))
        return [
            _Row(
                _label(run, case),
                case["floor_us"],
                case["bound_us"],
                _medians(case, "cuda") or _medians(case, "xla"),
                _medians(case, "plain"),
            )
            for case in run["cases"]
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"expected the output of `python -m jax_ep.bench --json` in {path!r}, found "
            f"{error!r:.200}."
        ) from None


def _time(us: float) -> str:
    return f"{us:.0f}" if us >= 100 else f"{us:.1f}"


def _table(rows: list[_Row]) -> str:
    head = ["Case"]
    for op in _OPS:
        head += [f"{op.capitalize()}, µs", "× floor", "× bound", "Plain, µs"]  # noqa: RUF001
    lines = [[*head, "Backward / forward"], ["---"] + ["--:"] * len(head)]
    for label, floor, bounds, own, plain in rows:
        cells = [label]
        for op in _OPS:
            us = own.get(op)
            cells += [_time(us), f"{us / floor:.2f}", f"{us / bounds[op]:.2f}"] if us else [""] * 3
            cells.append(_time(plain[op]) if op in plain else "")
        whole = own.keys() >= {*_OPS, "forward-backward"}
        forward = sum(own.get(op, 0) for op in _OPS)
        lines.append([*cells, f"{own['forward-backward'] / forward - 1:.2f}" if whole else ""])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _draw(rows: list[_Row], path: str) -> None:
    figure = _plot.figure(10, 1.2 + 0.3 * len(rows))
    panels = figure.subplots(1, len(_OPS), sharex=True, sharey=True)
    for panel, op in zip(panels, _OPS, strict=True):
        own, plain, bounds = (
            [getattr(row, field).get(op, float("nan")) / row.floor_us for row in rows]
            for field in ("own_us", "plain_us", "bound_us")
        )
        places = range(len(rows))
        panel.barh(places, plain, color="0.8", label="plain JAX")
        panel.barh(places, own, color="C0", label="jax-ep")
        panel.plot(bounds, places, "k|", markersize=12, label="byte bound")
        panel.set(title=op, xlabel="time over the floor")
    panels[0].set_yticks(range(len(rows)), [row.label for row in rows])
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    _plot.save(figure, path)


def _main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m jax_ep.bench.summary", description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN.json")
    parser.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    _output.add_flag(parser)
    args = parser.parse_args(argv)
    output = _output.Output(args)
    try:
        rows = [row for path in args.runs for row in _rows(path)]
        output.show(_table(rows))
        output.finish({"cases": [row._asdict() for row in rows]})
        if args.plot is not None:
            _draw(rows, args.plot)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    _main()
