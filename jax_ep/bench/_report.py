"""Turns measurements into the JSON records, and the records into a table."""

import numpy as np

from jax_ep.bench._case import Case
from jax_ep.bench._measure import DIRECTIONS, FP8_OPS, Outcome
from jax_ep.bench._output import Record, machine
from jax_ep.bench._ranks import Ranks


def run_record(ranks: Ranks, sharing: int, copy_rate: float, options: Record) -> Record:
    return {
        **machine(),
        "group": "local" if ranks.mesh is None else "mesh",
        "ranks": ranks.count,
        "ranks_per_device": sharing,
        "copy_gb_per_s": copy_rate / 1e9,
        **options,
        "cases": [],
    }


def case_record(run: Record, case: Case) -> Record:
    row_us = run["ranks_per_device"] * case.tokens * case.row_bytes / run["copy_gb_per_s"] / 1e3
    return {
        "model": case.model,
        "tokens": case.tokens,
        "hidden": case.hidden,
        "experts": case.experts,
        "slots": case.slots,
        "capacity": case.capacity,
        "capacity_raised": case.capacity_raised,
        "masked_slots": int((case.routing.expert_ids < 0).sum()),
        "floor_us": (case.slots + 1) * row_us,
        "bound_us": {op: rows * row_us for op, rows in case.staged_rows.items()},
        "link_bytes": case.link_bytes if run["group"] == "mesh" else None,
        "link_copy_us": None,
        "results": [],
    }


def result_record(case: Record, impl: str, mode: str | None, op: str, outcome: Outcome) -> Record:
    record: Record = {"impl": impl, "mode": mode, "op": op, "method": outcome.method}
    record |= {"status": outcome.status, "detail": outcome.detail}
    record |= dict.fromkeys(["median_us", "min_us", "max_us"])
    record |= dict.fromkeys(["times_floor", "times_dispatch", "link_gb_per_s"])
    if outcome.seconds:
        us = 1e6 * np.array(outcome.seconds)
        median = float(np.median(us))
        record |= {"median_us": median, "min_us": float(us.min()), "max_us": float(us.max())}
        record["times_floor"] = median / (DIRECTIONS[op] * case["floor_us"])
        if op in (*FP8_OPS, "dispatch-defaults"):
            medians = {(r["impl"], r["mode"], r["op"]): r["median_us"] for r in case["results"]}
            if usual := medians.get((impl, mode, "dispatch")):
                record["times_dispatch"] = median / usual
        elif case["link_bytes"] is not None:
            record["link_gb_per_s"] = DIRECTIONS[op] * case["link_bytes"] / median / 1e3
    return record


def run_text(run: Record) -> str:
    group = "Group.local" if run["group"] == "local" else "Group(mesh)"
    processes = f" in {run['processes']} processes" if run["processes"] > 1 else ""
    text = (
        f"{run['device']}, jax {run['jax']}: {run['ranks']} ranks on {group}{processes}, "
        f"copy rate {run['copy_gb_per_s']:.0f} GB/s"
    )
    if run["group"] == "mesh" and run["ranks_per_device"] > 1:
        text += (
            f"\nNote: {run['ranks_per_device']} ranks share one device. The floor counts all of "
            "them, and link GB/s describes no real link."
        )
    return text


def case_text(run: Record, case: Record) -> str:
    model = f"{case['model']}: " if case["model"] else ""
    layer = "" if run["layer"] is None else f" (layer {run['layer']})"
    raised = " (raised to fit the routing)" if case["capacity_raised"] else ""
    masked = f", {case['masked_slots']} slots masked" if case["masked_slots"] else ""
    link = "" if case["link_bytes"] is None else f"{'link GB/s':>11}"
    return (
        f"\n{model}T={case['tokens']} H={case['hidden']} E={case['experts']} K={case['slots']} "
        f"{run['dtype']}, routing {run['routing']}{layer}{masked}\n"
        f"capacity {case['capacity']}{raised}, floor {case['floor_us']:.1f} µs per direction\n"
        f"{'impl':<7}{'mode':<12}{'op':<18}{'method':<6}{'µs':>11}{'spread':>8}"
        f"{'× floor':>9}{'× dispatch':>12}{link}"  # noqa: RUF001
    )


def link_copy_text(case: Record) -> str:
    text = "plain includes a copy of every row that stands for the link"
    if case["link_copy_us"] is None:
        return f"{text}."
    shares = [
        f"{DIRECTIONS[result['op']] * case['link_copy_us'] / result['median_us']:.0%} of "
        f"{result['op']}"
        for result in case["results"]
        if result["impl"] == "plain" and result["status"] == "ok"
    ]
    return ", ".join([f"{text}: {case['link_copy_us']:.1f} µs per direction", *shares])


def result_text(result: Record) -> str:
    start = f"{result['impl']:<7}{result['mode'] or '-':<12}{result['op']:<18}"
    if result["status"] != "ok":
        return f"{start}{result['status']}: {result['detail']}"
    spread = (result["max_us"] - result["min_us"]) / result["median_us"]
    link = "" if result["link_gb_per_s"] is None else f"{result['link_gb_per_s']:>11.2f}"
    share = "" if result["times_dispatch"] is None else f"{result['times_dispatch']:.2f}"
    return (
        f"{start}{result['method']:<6}{result['median_us']:>11.1f}{spread:>8.1%}"
        f"{result['times_floor']:>9.2f}{share:>12}{link}"
    ).rstrip()
