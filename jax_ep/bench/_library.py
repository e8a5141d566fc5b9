"""jax-ep's own backends, in the form that the benchmark calls."""

from typing import Any, Protocol

import jax

import jax_ep
from jax_ep.bench._case import CAPACITY_FACTOR, Case


class Implementation(Protocol):
    """Per-rank operations. A plan is a pytree with at least `counts` and `dropped`."""

    def dispatch(self, x: jax.Array, expert_ids: jax.Array) -> tuple[jax.Array, Any]: ...

    def combine(self, rows: jax.Array, plan: Any, weights: jax.Array) -> jax.Array: ...

    def check(self) -> None: ...


class Library:
    def __init__(self, case: Case, group: "jax_ep.Group", mode: Any) -> None:
        self._case, self._group, self._mode = case, group, mode

    def dispatch(
        self, x: jax.Array, expert_ids: jax.Array, fp8: "jax_ep.FP8 | None" = None
    ) -> tuple[Any, "jax_ep.Plan"]:
        raised = self._case.capacity_raised
        rows, plan = jax_ep.dispatch(
            x,
            expert_ids,
            group=self._group,
            num_experts=self._case.experts,
            capacity=self._case.capacity if raised else None,
            capacity_factor=None if raised else CAPACITY_FACTOR,
            mode=self._mode,
            zero_tail=False,
            fp8=fp8,
        )
        # A carrier that left the program would have to be filled with zeros.
        return (rows.values, rows.scales) if isinstance(rows, jax_ep.Quantized) else rows, plan

    def dispatch_defaults(self, x: jax.Array, expert_ids: jax.Array) -> tuple[Any, "jax_ep.Plan"]:
        """With room for the worst case, and zeros in all of it that is not used."""
        return jax_ep.dispatch(
            x, expert_ids, group=self._group, num_experts=self._case.experts, mode=self._mode
        )

    def combine(self, rows: jax.Array, plan: "jax_ep.Plan", weights: jax.Array) -> jax.Array:
        return jax_ep.combine(rows, plan, weights)

    def check(self) -> None:
        self._group.check()
