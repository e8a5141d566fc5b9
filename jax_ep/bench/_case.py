"""One set of shapes with its routing, and what follows from them, worked out in NumPy."""

import dataclasses
import functools

import numpy as np

from jax_ep._exchange.spec import resolve_capacity
from jax_ep.bench._routing import Routing

CAPACITY_FACTOR = 1.25  # as the manual teaches


@dataclasses.dataclass(frozen=True)
class Case:
    model: str | None
    ranks: int
    tokens: int
    hidden: int
    experts: int
    slots: int
    dtype: np.dtype
    routing: Routing

    @property
    def local_experts(self) -> int:
        return -(-self.experts // self.ranks)

    @property
    def row_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    @functools.cached_property
    def destinations(self) -> np.ndarray:
        """[R,T,K]: the rank that each slot goes to, or -1."""
        return self.routing.expert_ids // self.local_experts

    @functools.cached_property
    def traffic(self) -> np.ndarray:
        """[R,R]: slots by source and destination."""
        return np.stack([np.bincount(d[d >= 0], minlength=self.ranks) for d in self.destinations])

    @property
    def usual_capacity(self) -> int:
        return resolve_capacity(
            None,
            capacity_factor=CAPACITY_FACTOR,
            num_ranks=self.ranks,
            tokens=self.tokens,
            slots=self.slots,
            num_experts=self.experts,
            alignment=1,
            unique_ids=False,
        )

    @property
    def capacity(self) -> int:
        """Enough for the fullest rank, so that no implementation saves time by dropping."""
        return max(self.usual_capacity, int(self.traffic.sum(0).max()))

    @property
    def capacity_raised(self) -> bool:
        return self.capacity > self.usual_capacity

    @functools.cached_property
    def _tokens_sent(self) -> np.ndarray:
        """[R,R]: tokens by destination and source."""
        return np.stack([(self.destinations == d).any(-1).sum(-1) for d in range(self.ranks)])

    @property
    def link_bytes(self) -> float:
        """The mean over ranks of the bytes that leave, with a token sent once per destination."""
        crossing = self._tokens_sent.sum() - self._tokens_sent.trace()
        return float(crossing) / self.ranks * self.row_bytes

    @property
    def staged_rows(self) -> dict[str, float]:
        """The rows' worth of reads and writes for each token, in a design that stages it."""
        ranks = float(self._tokens_sent.sum()) / (self.ranks * self.tokens)
        return {"dispatch": self.slots + 2 + ranks, "combine": self.slots + 1 + 2 * ranks}
