"""Runs the benchmark."""

import argparse
import math
import statistics
import sys
from collections.abc import Iterator

import jax

from jax_ep import launch
from jax_ep.bench import _flags, _output, _report, _timing
from jax_ep.bench._baseline import Plain
from jax_ep.bench._case import Case
from jax_ep.bench._library import Library
from jax_ep.bench._loop import MOST_TOKENS
from jax_ep.bench._measure import DIRECTIONS, PLAIN_OPS, USUAL_OPS, Measurer, Outcome
from jax_ep.bench._ranks import Ranks, smallest
from jax_ep.bench._reference import Reference
from jax_ep.bench._routing import InputError


def _outcomes(
    args: argparse.Namespace, case: Case, ranks: Ranks, sharing: int
) -> Iterator[tuple[str, str | None, str, Outcome]]:
    """Each row's implementation, mode, operation and outcome."""
    reference = Reference(case, ranks)
    ops = [op for op in DIRECTIONS if op in (args.op or USUAL_OPS)]
    looped = case.tokens <= MOST_TOKENS if args.method == "auto" else args.method == "loop"
    for name in dict.fromkeys(args.impl or _flags.IMPLEMENTATIONS):
        if name == "plain":
            measurer = Measurer(Plain(case, ranks), reference, ranks, sharing)
            yield from ((name, None, op, measurer.measure(op)) for op in ops if op in PLAIN_OPS)
            if ranks.mesh is None:
                yield name, None, "link-copy", measurer.measure("link-copy")
            continue
        try:
            group = ranks.group(backend=name, heap_bytes=args.heap_bytes, sms=args.sms)
        except ValueError as error:
            raise InputError(str(error)) from None
        except RuntimeError as error:
            yield from ((name, None, op, Outcome("unavailable", str(error))) for op in ops)
            continue
        cuda = name == "cuda"
        for mode in dict.fromkeys(args.mode or ["auto"]) if cuda else [None]:
            library = Library(case, group, mode or "auto")
            measurer = Measurer(library, reference, ranks, sharing, looped and cuda)
            yield from ((name, mode, op, measurer.measure(op)) for op in ops)
        group.close()


def _run(args: argparse.Namespace) -> int:
    recorded = _flags.recording(args)
    launch.initialize()
    ranks = Ranks(_flags.rank_count(args, recorded))
    cases = _flags.cases(args, recorded, ranks.count)
    leader = jax.process_index() == 0
    output = _output.Output(args, leader)

    # Only the process that reports measures the copy, and before the first collective. The others
    # then wait on the host for it to connect, which leaves a shared GPU idle.
    copy_rate = _timing.copy_rate() if leader else math.nan
    sharing = ranks.sharing()
    options = {name: getattr(args, name) for name in ("dtype", "heap_bytes", "sms", "routing")}
    options["layer"] = None if recorded is None else args.layer or 0
    run = _report.run_record(ranks, sharing, copy_rate, options)
    output.show(_report.run_text(run))
    failures = []
    for case in cases:
        record = _report.case_record(run, case)
        run["cases"].append(record)
        output.show(_report.case_text(run, record))
        for name, mode, op, outcome in _outcomes(args, case, ranks, sharing):
            if op == "link-copy":
                if outcome.seconds:
                    record["link_copy_us"] = 1e6 * statistics.median(outcome.seconds)
                output.show(_report.link_copy_text(record))
            else:
                record["results"].append(_report.result_record(record, name, mode, op, outcome))
                output.show(_report.result_text(record["results"][-1]))
            if outcome.status == "wrong" or (outcome.status == "unavailable" and args.impl):
                failures.append(f"FAILED: {name} {op} is {outcome.status}: {outcome.detail}")
    output.finish(run)
    if leader and failures:
        print(*failures, sep="\n", file=sys.stderr, flush=True)
    smallest(0)  # a barrier: no process may fail, and so end the job, before the report is out
    return 1 if failures else 0


def main(argv: list[str] | None = None) -> int:
    parser = _flags.parser()
    try:
        return _run(parser.parse_args(argv))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
