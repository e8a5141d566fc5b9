"""Makes a group as a program would, and says what it chose and whether its results are right."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

import jax_ep
from jax_ep.doctor import _trial
from jax_ep.doctor._report import Finding, counted


def across_devices(timeout: float) -> Iterator[Finding]:
    mesh = Mesh(np.array(jax.devices()), (_trial.AXIS,))
    yield from _check(functools.partial(jax_ep.Group, mesh), mesh, "all devices", timeout)


def on_one_device(timeout: float) -> Iterator[Finding]:
    """With a single device, only a local group sends anything."""
    if jax.device_count() == 1:
        make = functools.partial(jax_ep.Group.local, _trial.LOCAL_RANKS)
        yield from _check(make, None, "Group.local", timeout)


def _check(
    make: Callable[..., jax_ep.Group], mesh: Mesh | None, name: str, timeout: float
) -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group = make(_trial.AXIS, timeout=timeout)
    with group:
        name = f"{name}, {counted(group.size, 'rank')}"
        yield Finding("backend", "ok", f"{name}: {group.backend}")
        for warning in caught:
            if issubclass(warning.category, RuntimeWarning):
                why, found, fix = str(warning.message).rpartition(". ")
                yield Finding("backend", "warning", *((why, fix) if found else (fix,)))
        yield from _links(group)
        wrong = [
            f"rank {rank} in {mode} mode"
            for mode in _trial.MODES
            for rank in _trial.run(group, mesh, mode, _trial.SMALL, timeout).wrong
        ]
    if wrong:
        text = f"{name}: wrong results on {', '.join(wrong)}"
        yield Finding("exchange", "problem", text, _trial.WRONG_FIX)
    else:
        yield Finding("exchange", "ok", f"{name}: dispatch and combine match NumPy in both modes")


def _links(group: jax_ep.Group) -> Iterator[Finding]:
    pairs = collections.defaultdict(list)
    for rank, peer, transport, reason in group.describe():
        pairs[transport, reason].append([int(rank), int(peer)])
    for (transport, reason), ranks in pairs.items():
        text = f"{transport} for {counted(len(ranks), 'pair')} of ranks: {reason}"
        yield Finding("backend", "ok", text, data={"transport": transport, "pairs": ranks})
