"""Improves a placement by swapping replicas while that lowers the ranks' squared loads.

The squares are summed over the samples. So experts that are busy at different times come to share
a rank, and the balance outlasts the samples.
"""

import numpy as np

# A step compares this many replicas with that many, which bounds its time and memory.
_ROWS, _COLUMNS = 64, 256
# The search ends when a sweep gains nothing, or after the sweep that passes this many steps.
_LEAST_STEPS, _STEPS_PER_EXPERT = 280, 0.25
_LEAST_GAIN = 1e-6  # like a toll, in squares of the mean rank's load


def improve(
    experts: np.ndarray, samples: np.ndarray, nodes: np.ndarray, homes: int, toll: float
) -> np.ndarray:
    """A swap must gain `toll` for each further home that it takes out of its node.

    `samples` is [S, R·L + 1], over the mean rank's load.
    """
    search = _Search(experts, samples, nodes, homes, toll)
    places = np.arange(experts.size).reshape(experts.shape)
    parts = [nodes == node for node in range(nodes.max() + 1)] if toll == np.inf else [nodes >= 0]
    pools = [places[part, :homes] for part in parts] + [places[:, homes:]]
    pools = [pool.ravel() for pool in pools if len(pool) > 1 and pool.size]
    rng = np.random.RandomState(0)  # Unlike a Generator's, its stream is the same in every NumPy.
    steps = max(_LEAST_STEPS, _STEPS_PER_EXPERT * samples.shape[1])
    per_sweep = sum(-(-len(pool) // _ROWS) for pool in pools)
    for _ in range(int(steps / per_sweep) + 1 if pools else 0):
        if not sum(search.sweep(pool, rng) for pool in pools):
            break
    return search.experts.reshape(experts.shape)


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b.T` in pieces too small for OpenBLAS's threads, which crawl on a busy host."""
    rows = max(1, 2**18 // b.size)
    result, columns = np.empty((len(a), len(b))), b.T.copy()
    for start in range(0, len(a), rows):
        np.matmul(a[start : start + rows], columns, out=result[start : start + rows])
    return result


class _Search:
    """A place is an index into the flattened `experts`."""

    def __init__(
        self, experts: np.ndarray, samples: np.ndarray, nodes: np.ndarray, homes: int, toll: float
    ) -> None:
        ranks, self._width = experts.shape
        self.experts = experts.ravel().copy()
        self._nodes, self._homes = nodes.astype(np.int16), homes
        counts = np.bincount(experts[experts >= 0], minlength=samples.shape[1]).clip(1)
        self._replicated = (counts > 1).astype(np.int16)
        # Sums of products of whole numbers this small are exact, in whatever order they are added.
        loads = (samples / counts).T
        scale = np.sqrt(2.0**48 / len(samples) / self._width) / np.abs(loads).max()
        self._loads = np.ascontiguousarray(np.rint(loads * scale))
        self._totals = np.stack([self._loads[own].sum(axis=0) for own in experts])
        unit = scale * scale * len(samples) / 2
        self._toll, self._least_gain = toll * unit, _LEAST_GAIN * unit
        # Only a rank's first `spare` homes can be sent to the spares.
        self._room = self._width - homes - self._replicated[experts[:, :homes]].sum(axis=1)
        self._holds = np.zeros((ranks, len(counts)), bool)
        np.put_along_axis(self._holds, experts, experts >= 0, axis=1)
        self._held_by = np.zeros((len(counts), ranks), bool)  # since only rows are quick to read
        np.put_along_axis(self._held_by, experts.T, experts.T >= 0, axis=0)

    def sweep(self, pool: np.ndarray, rng: np.random.RandomState) -> int:
        """Offers each place of a pool to others. Returns the number of swaps."""
        swapped = 0
        # A step swaps once for each rank, so it should hold places of many.
        for mine in np.array_split(rng.permutation(pool), -(-len(pool) // _ROWS)):
            theirs = pool if len(pool) <= _COLUMNS else rng.choice(pool, _COLUMNS)
            swapped += self._step(mine, theirs)
        return swapped

    def _step(self, mine: np.ndarray, theirs: np.ndarray) -> int:
        change = self._changes(mine, theirs)
        best = change.argmin(axis=1)
        gains = -change[np.arange(len(mine)), best]
        rows = np.argsort(-gains, kind="stable")[: np.sum(gains > self._least_gain)]
        offers = np.stack([mine[rows], theirs[best[rows]]], axis=1)
        touched: set[int] = set()  # ranks whose changes are out of date
        taken = []
        for index, ranks in enumerate((offers // self._width).tolist()):
            if touched.isdisjoint(ranks):
                touched.update(ranks)
                taken.append(index)
        pairs = offers[taken]
        self._put(pairs.ravel(), self.experts[pairs[:, ::-1]].ravel())
        return len(pairs)

    def _changes(self, mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """[mine, theirs]: half of what a swap adds to the squares, or infinity if it is barred."""
        a, b = self.experts[mine], self.experts[theirs]
        rank, peer = mine // self._width, theirs // self._width
        load_a, load_b = self._loads[a], self._loads[b]
        rest_a, rest_b = self._totals[rank] - load_a, self._totals[peer] - load_b
        change = _dots(load_a, rest_b)
        change += _dots(rest_a, load_b)
        change -= np.einsum("is,is->i", load_a, rest_a)[:, None]
        change -= np.einsum("is,is->i", load_b, rest_b)

        barred = rank[:, None] == peer
        barred |= self._holds[rank].take(b, axis=1) | self._held_by[a].take(peer, axis=1)
        if mine[0] % self._width < self._homes:
            given = self._replicated[a][:, None] - self._replicated[b]
            barred |= (given > 0) & (self._room[peer] < 1)
            barred |= (given < 0) & (self._room[rank] < 1)[:, None]
            if self._toll < np.inf:
                change += self._toll * self._leaving(a[:, None], rank[:, None], b, peer)
        np.putmask(change, barred, np.inf)
        return change

    def _leaving(
        self, a: np.ndarray, rank: np.ndarray, b: np.ndarray, peer: np.ndarray
    ) -> np.ndarray:
        def away(expert: np.ndarray, holder: np.ndarray) -> np.ndarray:
            return (self._nodes[expert // self._homes] != self._nodes[holder]).view(np.int8)

        return np.maximum(away(a, peer) - away(a, rank) + away(b, rank) - away(b, peer), 0)

    def _put(self, places: np.ndarray, experts: np.ndarray) -> None:
        """No two of the places are on one rank."""
        ranks, columns = np.divmod(places, self._width)
        old, self.experts[places] = self.experts[places], experts
        self._totals[ranks] += self._loads[experts] - self._loads[old]
        for table in self._holds, self._held_by.T:
            table[ranks, old], table[ranks, experts] = False, experts >= 0
        freed = self._replicated[old] - self._replicated[experts]
        self._room[ranks] += freed * (columns < self._homes)
