"""One round on one rank: dispatch, experts and combine, within a fixed number of rows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jax_ep._exchange.combine import combine
from jax_ep._exchange.dispatch import dispatch, make_plan, redispatch
from jax_ep._exchange.overlap import overlap
from jax_ep._exchange.payload import PerSlot
from jax_ep._exchange.plan import Plan
from jax_ep._exchange.spec import experts_per_rank, resolve_capacity, worst_case_rows
from jax_ep._moe.options import MoEOptions
from jax_ep._runtime.group import Group

Experts = Callable[[Any, Any, jax.Array], jax.Array]

# Granite's recorded routing sends its fullest rank up to 1.63 times the mean.
_DEFAULT_FACTOR = 1.75
# Few tokens are seldom balanced, and this many rows cost less than asking whether any are left.
_FEW_ROWS = 4096
# The matmul kernels copy rows that do not come in whole tiles.
_TILE = 128


@dataclasses.dataclass(frozen=True)
class Round:
    """What all rounds of a layer share."""

    group: Group
    num_experts: int
    experts: Experts
    options: MoEOptions
    alignment: int = 1
    zero_tail: bool = False
    unique_ids: bool = False

    def micro_batches(self, tokens: int) -> list[int]:
        """The tokens in each part of the first round."""
        asked = self.options.overlap
        if asked:
            self.group._check_overlap()
        wanted = self.group._overlap if asked is None else asked
        return [tokens // 2, tokens - tokens // 2] if wanted and tokens > 1 else [tokens]

    def worst_case(self, tokens: int, slots: int) -> int:
        return resolve_capacity(
            None,
            num_ranks=self.group.size,
            tokens=tokens,
            slots=slots,
            num_experts=self.num_experts,
            alignment=self.alignment,
            unique_ids=self.unique_ids,
        )

    def capacity(self, tokens: int, slots: int) -> int:
        worst, factor = self.worst_case(tokens, slots), self.options.capacity_factor
        if factor is None:
            bounded = self.options.dropless and worst > _FEW_ROWS
            factor = _DEFAULT_FACTOR if bounded else math.inf
        if factor == math.inf:
            return worst
        local = experts_per_rank(self.num_experts, self.group.size)
        rows = math.ceil(factor * self.group.size * tokens * slots * local / self.num_experts)
        if rows > _FEW_ROWS:
            rows += -rows % _TILE
        return min(worst, worst_case_rows(rows, 1, local, self.alignment))

    def run(
        self,
        capacities: Sequence[int],
        ids: jax.Array,
        x: jax.Array,
        weights: jax.Array,
        params: Any,
        beside: Partial | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the sum over the slots that fitted, and the ids with those slots masked.

        There is a capacity for each micro-batch. `beside()` is added to the sum.
        """
        if len(capacities) == 2:
            y, kept = self._overlapped(capacities, ids, x, weights, params, beside)
        else:
            payload, fp8 = self._payload(x, weights), self.options.fp8
            rows, plan = dispatch(payload, ids, fp8=fp8, **self._planning(capacities[0]))
            y, kept = self._receive(self._compute(rows, plan, params), plan, weights), plan.kept
            y = y if beside is None else y + beside()
        return y, jnp.where(kept, -1, ids)

    def _overlapped(
        self,
        capacities: Sequence[int],
        ids: jax.Array,
        x: jax.Array,
        weights: jax.Array,
        params: Any,
        beside: Partial | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Runs micro-batches a and b, each one's exchanges beside the other's experts."""
        sizes = self.micro_batches(len(x))
        (x_a, x_b), (weights_a, weights_b) = (jax.lax.split(array, sizes) for array in (x, weights))
        halves = zip(jax.lax.split(ids, sizes), capacities, strict=True)
        plan_a, plan_b = (make_plan(half, **self._planning(rows)) for half, rows in halves)
        rows_a = redispatch(self._payload(x_a, weights_a), plan_a, fp8=self.options.fp8)
        rows_b, out_a = overlap(
            lambda: redispatch(self._payload(x_b, weights_b), plan_b, fp8=self.options.fp8),
            lambda: self._compute(rows_a, plan_a, params),
        )
        y_a, out_b = overlap(
            lambda: self._receive(out_a, plan_a, weights_a),
            lambda: self._compute(rows_b, plan_b, params),
        )
        y_b, term = overlap(
            lambda: self._receive(out_b, plan_b, weights_b), beside or (lambda: None)
        )
        y, kept = jnp.concatenate([y_a, y_b]), jnp.concatenate([plan_a.kept, plan_b.kept])
        return y if term is None else y + term, kept

    def _planning(self, capacity: int) -> dict[str, Any]:
        return {
            "group": self.group,
            "num_experts": self.num_experts,
            "capacity": capacity,
            "alignment": self.alignment,
            "mode": self.options.mode,
            "zero_tail": self.zero_tail,
        }

    def _payload(self, x: jax.Array, weights: jax.Array) -> Any:
        return (x, PerSlot(weights)) if self.options.weights_first else x

    def _compute(self, rows: Any, plan: Plan, params: Any) -> jax.Array:
        with jax.named_scope("experts"):
            if self.options.weights_first:
                rows, scale = rows
                rows = (rows * scale[:, None]).astype(rows.dtype)
            return self.experts(params, rows, plan.group_sizes)

    def _receive(self, rows: jax.Array, plan: Plan, weights: jax.Array) -> jax.Array:
        scale = None if self.options.weights_first else weights
        return combine(rows, plan, scale, precise=self.options.precise)
