"""Chooses the ranks of the experts and of their replicas from measured loads.

It works on `experts`, int[R, L + spare], whose first L columns are homes. Experts from E up to R·L
pad the homes and have no load. Every step is deterministic, so all processes get one result.
"""

import numpy as np

from jax_ep._placement import swaps

# Homes leave their nodes only if that takes this much off the fullest rank.
_WORTH_LEAVING = 0.02
_LEVELLING_ROUNDS = 200
# A swap's cost grows with the samples, so more than these allow are condensed.
_LEAST_SAMPLES, _MOST_VALUES = 64, 2**16


def plan(samples: np.ndarray, nodes: np.ndarray, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """From loads [samples, E], returns `experts` and each replica's share of its expert."""
    ranks, count = len(nodes), samples.shape[1]
    homes = -(-count // ranks)
    # Whole numbers this small add up exactly, in whatever order a machine adds them.
    samples = np.ceil(samples / samples.max() * 2**16) if samples.any() else np.ones((1, count))
    # The last column is for unused spares, whose expert is -1.
    samples = np.pad(samples, ((0, 0), (0, ranks * homes + 1 - count)))
    mean = samples.sum() / len(samples) / ranks
    loads = samples.mean(axis=0) / mean
    few = _condensed(samples, max(_LEAST_SAMPLES, _MOST_VALUES // len(loads))) / mean

    def fullest(experts: np.ndarray) -> float:
        totals = (samples[:, experts] * _level(experts, loads)).sum(axis=2)
        return totals.max(axis=1).mean() / mean

    counts = _count_replicas(loads, nodes, homes, spare)
    dealt = _deal(loads / counts, counts, nodes, homes, spare)
    best = swaps.improve(dealt, few, nodes, homes, toll=np.inf)
    if nodes.any() and fullest(best) > 1 + _WORTH_LEAVING:
        spread = swaps.improve(best, few, nodes, homes, toll=2 * _WORTH_LEAVING**2)
        if fullest(spread) < fullest(best) - _WORTH_LEAVING:
            best = spread

    # Only a rank's first `spare` homes are sent to the spares.
    unique = _replicas(best)[:, :homes] == 1
    order = np.lexsort((best[:, :homes], unique))
    best[:, :homes] = np.take_along_axis(best[:, :homes], order, axis=1)
    return best, _level(best, loads)


def _condensed(samples: np.ndarray, most: int) -> np.ndarray:
    """At most so many samples, with the same mean, and about the same covariances."""
    if len(samples) <= most:
        return samples
    mean = samples.mean(axis=0)
    # In a sum of deviations with random signs, products of different samples cancel on average.
    signs = np.random.RandomState(0).choice([-1, 1], (len(samples), 1))
    deviations = (samples - np.rint(mean)) * signs
    sums = np.stack([deviations[start::most].sum(axis=0) for start in range(most)])
    return mean + (sums - sums.mean(axis=0)) * np.sqrt(most / len(samples))


def _count_replicas(loads: np.ndarray, nodes: np.ndarray, homes: int, spare: int) -> np.ndarray:
    """Gives each spare in turn to the expert whose replicas are the busiest."""
    counts = np.ones(len(loads), np.int64)
    node_of = np.repeat(nodes, homes)
    room = np.bincount(nodes) * spare  # for the homes of replicated experts
    for _ in range(len(nodes) * spare):
        allowed = (counts[:-1] < len(nodes)) & ((counts[:-1] > 1) | (room[node_of] > 0))
        gain = np.where(allowed, (loads / counts)[:-1], 0)
        if not gain.any():
            break
        expert = gain.argmax()
        room[node_of[expert]] -= counts[expert] == 1
        counts[expert] += 1
    return counts


def _deal(
    weights: np.ndarray, counts: np.ndarray, nodes: np.ndarray, homes: int, spare: int
) -> np.ndarray:
    """Puts the heaviest first on the emptiest rank. Homes stay in the node of rank e // L."""
    experts = np.full((len(nodes), homes + spare), -1)
    totals, filled = np.zeros(len(nodes)), np.zeros(len(nodes), np.int64)

    def put(expert: int, allowed: np.ndarray, limit: int) -> int:
        allowed = allowed & (filled < limit)
        rank = int(np.where(allowed, totals, np.inf).argmin())
        if allowed[rank]:
            experts[rank, filled[rank]] = expert
            filled[rank] += 1
            totals[rank] += weights[expert]
        return rank

    heaviest = np.argsort(-weights[:-1], kind="stable")
    replicated, single = heaviest[counts[heaviest] > 1], heaviest[counts[heaviest] == 1]
    home_of = {e: put(e, nodes == nodes[e // homes], min(homes, spare)) for e in replicated}
    for expert in single:
        put(expert, nodes == nodes[expert // homes], homes)
    for expert, home in home_of.items():
        without = np.arange(len(nodes)) != home
        for _ in range(counts[expert] - 1):
            without[put(expert, without, homes + spare)] = False
    return experts


def _level(experts: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Starts from equal shares, and shifts each expert's tokens towards its emptier ranks."""
    shares = np.where(experts < 0, 0, 1 / _replicas(experts))
    for _ in range(_LEVELLING_ROUNDS):
        totals = (loads[experts] * shares).sum(axis=1, keepdims=True)
        shares = shares / np.maximum(totals, 1e-9)
        sums = np.bincount(experts.ravel() + 1, shares.ravel())[experts + 1]
        shares = shares / np.where(experts < 0, 1, sums)
    return shares


def _replicas(experts: np.ndarray) -> np.ndarray:
    """For each replica, how many its expert has."""
    return np.bincount(experts.ravel() + 1)[experts + 1]
