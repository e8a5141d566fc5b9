"""One round on one rank: dispatch, experts and combine, within a fixed number of rows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._cargo import PerSlot
from jax_ep._combine import combine
from jax_ep._dispatch import dispatch
from jax_ep._group import Group
from jax_ep._moe.options import MoEOptions
from jax_ep._plan import Plan
from jax_ep._spec import experts_per_rank, worst_case_rows

Experts = Callable[[Any, Any, jax.Array], jax.Array]

# Granite's recorded routing sends its fullest rank up to 1.63 times the mean.
_DEFAULT_FACTOR = 1.75
# Few tokens are seldom balanced, and this many rows cost less than asking whether any are left.
_FEW_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class Round:
    """What all rounds of a layer share. Its methods are the phases, in order."""

    group: Group
    num_experts: int
    experts: Experts
    options: MoEOptions
    alignment: int = 1
    zero_tail: bool = False
    unique_ids: bool = False

    def micro_batches(self, tokens: int) -> list[int]:
        """The tokens in each part of the first round."""
        overlap = self.options.overlap
        if overlap and self.group.backend == "cuda" and not self.group._overlap:
            raise ValueError(
                "expected a group with a stream of its own for overlap=True, found "
                f"{self.group}. Make the group with overlap=True."
            )
        wanted = self.group._overlap if overlap is None else overlap
        return _even_split(tokens, 2 if wanted and tokens > 1 else 1)

    def worst_case(self, tokens: int, slots: int) -> int:
        local = experts_per_rank(self.num_experts, self.group.size)
        slots = min(slots, local) if self.unique_ids else slots
        return worst_case_rows(self.group.size * tokens, slots, local, self.alignment)

    def capacity(self, tokens: int, slots: int) -> int:
        worst, factor = self.worst_case(tokens, slots), self.options.capacity_factor
        if factor is None:
            bounded = self.options.dropless and worst > _FEW_ROWS
            factor = _DEFAULT_FACTOR if bounded else math.inf
        if factor == math.inf:
            return worst
        local = experts_per_rank(self.num_experts, self.group.size)
        rows = math.ceil(factor * self.group.size * tokens * slots * local / self.num_experts)
        return min(worst, worst_case_rows(rows, 1, local, self.alignment))

    def send(
        self, capacity: int, ids: jax.Array, x: jax.Array, weights: jax.Array
    ) -> tuple[Any, Plan]:
        return dispatch(
            (x, PerSlot(weights)) if self.options.weights_first else x,
            ids,
            group=self.group,
            num_experts=self.num_experts,
            capacity=capacity,
            alignment=self.alignment,
            mode=self.options.mode,
            zero_tail=self.zero_tail,
            fp8=self.options.fp8,
        )

    def compute(self, rows: Any, plan: Plan, params: Any) -> jax.Array:
        if self.options.weights_first:
            rows, scale = rows
            rows = (rows * scale[:, None]).astype(rows.dtype)
        with jax.named_scope("experts"):
            return self.experts(params, rows, plan.group_sizes)

    def receive(self, rows: jax.Array, plan: Plan, weights: jax.Array) -> jax.Array:
        scale = None if self.options.weights_first else weights
        return combine(rows, plan, scale, precise=self.options.precise)

    def run(
        self,
        capacities: Sequence[int],
        ids: jax.Array,
        x: jax.Array,
        weights: jax.Array,
        params: Any,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the sum over the slots that fitted, and the ids with those slots masked.

        Each capacity is a micro-batch's. They share no value, and each phase is issued for all
        before the next, so that no exchange queues behind one that waits for experts.
        """
        sizes = _even_split(len(x), len(capacities))
        batches = zip(
            capacities, *(jax.lax.split(a, sizes) for a in (ids, x, weights)), strict=True
        )
        sent = [(*self.send(*batch), batch[-1]) for batch in batches]
        done = [(self.compute(rows, plan, params), plan, w) for rows, plan, w in sent]
        y = jnp.concatenate([self.receive(*batch) for batch in done])
        return y, jnp.where(jnp.concatenate([plan.kept for _, plan, _ in sent]), -1, ids)


def _even_split(total: int, parts: int) -> list[int]:
    return [(total + i) // parts for i in range(parts)]
