"""Bringing experts' rows back to their tokens."""

import jax
from jax.typing import ArrayLike

from jax_ep._common import checks, remat
from jax_ep._exchange import primitives
from jax_ep._exchange.plan import Plan, open_plan
from jax_ep._exchange.spec import OUTPUT_NAME


def combine(
    rows: ArrayLike, plan: Plan, weights: ArrayLike | None = None, *, precise: bool = False
) -> jax.Array:
    """Gives each token the sum of weight times row over its kept slots, accumulated in float32.

    A token with expert_ids [0, 2] and weights [0.25, 0.5], whose experts made the rows p and q,
    gets 0.25·p + 0.5·q. Padding and tail rows are never read.

    Args:
      rows: [capacity, H] in bfloat16, float16 or float32, laid out as `dispatch` returned them.
        H may differ from the dispatched array's.
      plan: from `dispatch` or `make_plan`.
      weights: [T, K] floats, or None for ones. They are not renormalised when slots drop.
      precise: by default each rank's partial sum is rounded to the rows' dtype before it is sent.
        If True, rows are sent one by one, summed in slot order and rounded once, so a token's
        bits depend on neither the number of ranks nor the other tokens.

    Returns:
      [T, H] in the rows' dtype.
    """
    spec, routes = open_plan("combine", plan)
    array = checks.payload("rows", rows, "[capacity, H]")
    if array.shape[0] != spec.capacity:
        raise ValueError(
            f"expected rows of shape [capacity, H] with the plan's capacity {spec.capacity}, found "
            f"{array.shape}. Pass all the rows that dispatch returned, the tail included."
        )
    scales = None
    if weights is not None:
        scales = checks.float32_weights(checks.per_slot("weights", weights, routes.rows.shape))
    out = primitives.combine(array, scales, routes, spec, checks.flag("precise", precise))
    return remat.named(out, OUTPUT_NAME)
