"""Chooses the ranks of the experts and of their replicas from measured loads.

It works on `experts`, int[R, L + spare], whose first L columns are homes. Experts from E up to R·L
pad the homes and have no load. Every step is deterministic, so all processes get one result.
"""

from typing import Any

import numpy as np

# Homes leave their nodes only if that takes this much off the fullest rank.
_WORTH_LEAVING = 0.02
_SWEEPS = 50
_LEVELLING_ROUNDS = 200


def plan(samples: np.ndarray, nodes: np.ndarray, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """From loads [samples, E], returns `experts` and each replica's share of its expert."""
    ranks, count = len(nodes), samples.shape[1]
    homes = -(-count // ranks)
    # Products of whole numbers this small add up exactly, in whatever order a machine adds them.
    samples = np.ceil(samples / samples.max() * 2**16) if samples.any() else np.ones((1, count))
    # The last column is for unused spares, whose expert is -1.
    samples = np.pad(samples, ((0, 0), (0, ranks * homes + 1 - count)))
    mean = samples.sum() / len(samples) / ranks
    loads = samples.mean(axis=0) / mean
    moments = samples.T @ samples / len(samples) / mean**2

    def fullest(experts: np.ndarray) -> float:
        totals = (samples[:, experts] * _level(experts, loads)).sum(axis=2)
        return totals.max(axis=1).mean() / mean

    counts = _count_replicas(loads, nodes, homes, spare)
    dealt = _deal(loads / counts, counts, nodes, homes, spare)
    best = _improve(dealt, moments, nodes, homes, toll=np.inf)
    if nodes.any():
        spread = _improve(best, moments, nodes, homes, toll=2 * _WORTH_LEAVING**2)
        if fullest(spread) < fullest(best) - _WORTH_LEAVING:
            best = spread

    # Only a rank's first `spare` homes are sent to the spares.
    unique = _replicas(best)[:, :homes] == 1
    order = np.lexsort((best[:, :homes], unique))
    best[:, :homes] = np.take_along_axis(best[:, :homes], order, axis=1)
    return best, _level(best, loads)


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
    totals = np.zeros(len(nodes))

    def put(expert: Any, allowed: np.ndarray, start: int, stop: int) -> None:
        free = experts[:, start:stop] < 0
        allowed = allowed & free.any(axis=1)
        if allowed.any():
            rank = np.where(allowed, totals, np.inf).argmin()
            experts[rank, start + free[rank].argmax()] = expert
            totals[rank] += weights[expert]

    heaviest = np.argsort(-weights[:-1], kind="stable")
    replicated = counts[heaviest] > 1
    for expert in heaviest[replicated]:
        put(expert, nodes == nodes[expert // homes], 0, min(homes, spare))
    for expert in heaviest[~replicated]:
        put(expert, nodes == nodes[expert // homes], 0, homes)
    for expert in np.repeat(heaviest, counts[heaviest] - 1):
        put(expert, (experts != expert).all(axis=1), homes, homes + spare)
    return experts


def _improve(
    experts: np.ndarray, moments: np.ndarray, nodes: np.ndarray, homes: int, toll: float
) -> np.ndarray:
    """Swaps replicas while that lowers the ranks' squared loads, summed over the samples.

    So experts that are busy at different times come to share a rank, and the balance outlasts
    the samples. A swap must also gain `toll` for each further home that it takes out of its node.
    """
    experts = experts.copy()
    counts = np.bincount(experts[experts >= 0], minlength=len(moments)).clip(1)
    products = moments / counts / counts[:, None]  # of two replicas' loads
    with_rank = products[experts].sum(axis=1)  # of a rank's load and a replica's
    is_home = np.arange(experts.shape[1]) < homes
    spare = experts.shape[1] - homes
    other = np.arange(len(experts))[:, None, None]

    def away(expert: np.ndarray, rank: Any) -> np.ndarray:
        return (nodes[expert // homes] != nodes[rank]).astype(np.int64)

    def swap_best(rank: int) -> bool:
        # The axes are: the other rank, this rank's replica, and the other's replica.
        mine, theirs = experts[rank][None, :, None], experts[:, None, :]
        lead = with_rank[rank] - with_rank
        change = lead[other, theirs] - lead[other, mine] - 2 * products[mine, theirs]
        change = 2 * (change + products[mine, mine] + products[theirs, theirs])
        leaving = away(mine, other) - away(mine, rank) + away(theirs, rank) - away(theirs, other)
        change += np.where(is_home & (leaving > 0), toll, 0) * leaving.clip(1)

        twice = (mine == theirs) & (mine >= 0)
        allowed = ~twice.any(axis=2, keepdims=True) & ~twice.any(axis=1, keepdims=True)
        offered = (is_home & (counts[experts] > 1)).astype(np.int64)
        room = spare - offered.sum(axis=1)
        given = offered[rank][None, :, None] - offered[:, None, :]
        allowed &= (is_home[:, None] == is_home) & (given <= room[other]) & (-given <= room[rank])

        peer, i, j = np.unravel_index(np.where(allowed, change, 0).argmin(), change.shape)
        if not allowed[peer, i, j] or change[peer, i, j] > -1e-6:
            return False
        experts[rank, i], experts[peer, j] = experts[peer, j], experts[rank, i]
        both = np.array([rank, peer])
        with_rank[both] = products[experts[both]].sum(axis=1)
        return True

    for _ in range(_SWEEPS):
        squares = np.take_along_axis(with_rank, experts, axis=1).sum(axis=1)
        if not sum(swap_best(rank) for rank in np.argsort(-squares, kind="stable")):
            break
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
