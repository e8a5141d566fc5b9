"""The result of planning: where every slot goes."""

import dataclasses
from typing import Any

import jax

from jax_ep._exchange.spec import Routes, Spec


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """One rank's share of a routing. A pytree of arrays, made by `dispatch` or `make_plan`.

    Attributes:
      counts: int32[L], the real rows of each local expert, after drops.
      group_sizes: int32[L], `counts` rounded up to the alignment.
      kept: bool[T, K], this rank's slots that arrived.
      dropped: int32[], how many of this rank's valid slots did not.
    """

    counts: jax.Array
    group_sizes: jax.Array
    kept: jax.Array
    dropped: jax.Array
    _routes: Routes = dataclasses.field(repr=False)
    _spec: Spec = dataclasses.field(repr=False, metadata={"static": True})


def open_plan(op: str, plan: Any) -> tuple[Spec, Routes]:
    """Checks that `op` can use `plan` here, and returns its private parts."""
    if not isinstance(plan, Plan):
        raise TypeError(
            f"{op} expected a Plan as its second argument, found {type(plan).__name__}. "
            "Pass the plan that dispatch or make_plan returned."
        )
    spec, routes = plan._spec, plan._routes
    spec.group._check_call(op)
    if routes.rows.ndim != 2 or routes.bounds.shape != (2 * spec.local_experts + 2,):
        raise ValueError(
            f"{op} expected one rank's plan, with counts of shape {(spec.local_experts,)}, found "
            f"{plan.counts.shape}. Pass the plan in split over {spec.group._axis!r} as it came out."
        )
    return spec, routes
