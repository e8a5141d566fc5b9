"""The contract in plain NumPy, written to be obvious. It shares no code with the library.

Arrays hold all ranks: tokens are [R, T, H], slots [R, T, K] and rows [R, capacity, H].
Sums are taken in float64, or in complex128 for `derivative`.
"""

import dataclasses

import numpy as np


def round_up(n, multiple):
    return -(-n // multiple) * multiple


def local_experts(num_experts, ranks):
    return -(-num_experts // ranks)


def default_capacity(ranks, tokens, slots, num_experts, alignment=1, unique_ids=False):
    local = local_experts(num_experts, ranks)
    slots = min(slots, local) if unique_ids else slots
    return round_up(ranks * tokens * slots + local * (alignment - 1), alignment)


def widen(a):
    return a if np.iscomplexobj(a) else np.asarray(a).astype(np.float64)


@dataclasses.dataclass
class Routes:
    """Where every slot goes. `rank` and `row` mean something only where `kept` is set."""

    counts: np.ndarray  # [R, L]
    group_sizes: np.ndarray  # [R, L]
    kept: np.ndarray  # [R, T, K]
    dropped: np.ndarray  # [R]
    rank: np.ndarray  # [R, T, K]
    row: np.ndarray  # [R, T, K]
    real: np.ndarray  # [R, capacity]: the row holds a token
    tail: np.ndarray  # [R, capacity]: the row lies after the last group

    def dispatch_slots(self, values):
        rows = np.zeros(self.real.shape + values.shape[3:], values.dtype)
        rows[self.rank[self.kept], self.row[self.kept]] = values[self.kept]
        return rows

    def dispatch(self, x):
        return self.dispatch_slots(np.broadcast_to(x[:, :, None], self.kept.shape + x.shape[2:]))

    def collect(self, rows):
        """Each slot's row, or zero: [R, capacity, ...] -> [R, T, K, ...]."""
        values = np.zeros(self.kept.shape + rows.shape[2:], rows.dtype)
        values[self.kept] = rows[self.rank[self.kept], self.row[self.kept]]
        return values

    def _kept_weights(self, weights):
        return np.where(self.kept, 1.0 if weights is None else widen(weights), 0)[..., None]

    def combine(self, rows, weights=None):
        return (self._kept_weights(weights) * widen(self.collect(rows))).sum(axis=2)

    def combine_precise(self, rows, weights=None):
        """Multiplies, then adds, in float32 and in slot order; rounds once to the rows' dtype."""
        terms = self._kept_weights(weights).astype("f4") * self.collect(rows).astype("f4")
        total = np.zeros(terms.shape[:2] + terms.shape[3:], np.float32)
        for slot in range(terms.shape[2]):
            total += terms[:, :, slot]
        return total.astype(rows.dtype)

    def combine_vjp(self, rows, weights, dy):
        """The gradients of `combine` for its rows and weights."""
        dy = widen(dy)[:, :, None]
        drows = self.dispatch_slots(self._kept_weights(weights) * dy)
        return drows, (widen(self.collect(rows)) * dy).sum(axis=-1)


def route(ids, *, num_experts, capacity=None, alignment=1, unique_ids=False):
    ranks, tokens, slots = ids.shape
    local = local_experts(num_experts, ranks)
    if capacity is None:
        capacity = default_capacity(ranks, tokens, slots, num_experts, alignment, unique_ids)

    queues = [[[] for _ in range(local)] for _ in range(ranks)]
    dropped = np.zeros(ranks, np.int32)
    for slot in np.ndindex(ids.shape):  # Source rank, then token, then slot.
        expert = int(ids[slot])
        if 0 <= expert < num_experts:
            queues[expert // local][expert % local].append(slot)

    for experts in queues:
        while sum(round_up(len(queue), alignment) for queue in experts) > capacity:
            fullest = max(reversed(experts), key=len)  # `max` takes the first of equals.
            source, _, _ = fullest.pop()
            dropped[source] += 1

    counts = np.array([[len(queue) for queue in experts] for experts in queues], np.int32)
    group_sizes = round_up(counts, alignment)
    routes = Routes(
        counts=counts,
        group_sizes=group_sizes,
        kept=np.zeros(ids.shape, bool),
        dropped=dropped,
        rank=np.zeros(ids.shape, int),
        row=np.zeros(ids.shape, int),
        real=np.zeros((ranks, capacity), bool),
        tail=np.arange(capacity) >= group_sizes.sum(axis=1, keepdims=True),
    )
    for rank, experts in enumerate(queues):
        for expert, queue in enumerate(experts):
            for row, slot in enumerate(queue, start=int(group_sizes[rank, :expert].sum())):
                routes.kept[slot], routes.rank[slot], routes.row[slot] = True, rank, row
                routes.real[rank, row] = True
    return routes


def layout(ids, num_experts, ranks):
    """`token_in_rank`, `tokens_per_rank` and `tokens_per_expert` for one rank's [T, K] ids."""
    token_in_rank = np.zeros((len(ids), ranks), bool)
    tokens_per_expert = np.zeros(num_experts, np.int32)
    for token, experts in enumerate(ids.tolist()):
        for expert in experts:
            if 0 <= expert < num_experts:
                token_in_rank[token, expert // local_experts(num_experts, ranks)] = True
                tokens_per_expert[expert] += 1
    return token_in_rank, token_in_rank.sum(axis=0, dtype=np.int32), tokens_per_expert


def gain(capacity):
    """A factor for each row of `layer`, so that its result depends on the order of the rows."""
    return (1 + np.cos(np.arange(capacity)) / 2).astype(np.float32)[:, None]


def layer(routes, x, weights):
    """A small nonlinear layer, for tests of transformations."""
    rows = np.tanh(routes.dispatch(widen(x)))
    return routes.combine(rows * gain(rows.shape[1]), weights)


def layer_vjp(routes, x, weights, dy):
    rows = np.tanh(routes.dispatch(widen(x)))
    scale = gain(rows.shape[1])
    drows, dweights = routes.combine_vjp(rows * scale, weights, dy)
    return routes.combine(drows * scale * (1 - rows**2)), dweights


def loss_gradients(routes, x, weights):
    """The gradients of half the sum of squares of `layer`, over all ranks."""
    return layer_vjp(routes, x, weights, layer(routes, x, weights))


def derivative(fn, primals, tangents):
    """A directional derivative by a complex step, which is free of cancellation."""
    step = 1e-30
    out = fn(*(widen(p) + 1j * step * widen(t) for p, t in zip(primals, tangents, strict=True)))
    return tuple(o.imag / step for o in out) if isinstance(out, tuple) else out.imag / step
