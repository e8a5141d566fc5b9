"""JAX primitives, with their rules written once for both backends.

With the routes fixed, `scaled`, `combine` and `dots` are the three partial derivatives of

    sum over kept slots (t, k) of  weights[t, k] * <x[t], rows[row(t, k)]>,

so each one's transposes are the other two, and derivatives of any order need nothing more.
Dispatch and the combine without weights are the case of all weights one.
"""

from jax_ep._exchange.primitives import derivatives as derivatives
from jax_ep._exchange.primitives import unfusing as unfusing
from jax_ep._exchange.primitives.exchanges import combine, dispatch, plan, plan_dispatch

__all__ = ["combine", "dispatch", "plan", "plan_dispatch"]
