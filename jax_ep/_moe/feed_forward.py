"""The two-layer network that experts are, as a function of one rank's parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jax_ep._grouped_matmul import grouped_matmul

Params = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class FeedForward:
    """Takes w_in [H, 2 or 1, F] and w_out [F, H], and perhaps b_in [2 or 1, F] and b_out [H]."""

    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    gated: bool | Callable[[jax.Array, jax.Array], jax.Array] = True
    tensor_axis: str | None = None  # F is split over it, so results are partial sums.

    def dense(self, params: Params, x: jax.Array) -> jax.Array:
        return self._apply(params, x, 0, jnp.dot, lambda bias: bias)

    def grouped(self, params: Params, rows: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """With a leading axis of experts on each parameter. The tail may hold anything."""
        return self._apply(
            params,
            rows,
            1,
            functools.partial(grouped_matmul, group_sizes=group_sizes, zero_tail=False),
            lambda bias: _bias_of_rows(bias, group_sizes, len(rows)),
        )

    def _apply(
        self,
        params: Params,
        x: jax.Array,
        leading: int,
        matmul: Callable[[jax.Array, jax.Array], jax.Array],
        spread: Callable[[jax.Array], jax.Array],
    ) -> jax.Array:
        # Gate and up are one matmul, so that x is read once and its gradient needs no sum.
        h = matmul(x, jax.lax.collapse(params["w_in"], leading + 1))
        if "b_in" in params:
            h += spread(jax.lax.collapse(params["b_in"], leading))
        # Recomputed, so that the backward pass keeps h and none of its float32 intermediates.
        y = matmul(jax.checkpoint(self._activate)(h), params["w_out"])
        if "b_out" in params:
            bias = params["b_out"]
            if self.tensor_axis is not None:
                bias = jnp.where(jax.lax.axis_index(self.tensor_axis) == 0, bias, 0)
            y += spread(bias)
        return y

    def _activate(self, h: jax.Array) -> jax.Array:
        if not self.gated:
            return self.activation(h.astype(jnp.float32)).astype(h.dtype)
        gate, up = (half.astype(jnp.float32) for half in jnp.split(h, 2, axis=-1))
        out = self.gated(gate, up) if callable(self.gated) else self.activation(gate) * up
        return out.astype(h.dtype)


def _bias_of_rows(bias: jax.Array, group_sizes: jax.Array, rows: int) -> jax.Array:
    """[L, N] -> [rows, N]. A matmul, whose gradient is summed in float32 and in a fixed order."""
    index, ends = jnp.arange(rows)[:, None], jnp.cumsum(group_sizes)
    member = (index >= ends - group_sizes) & (index < ends)
    spread = jnp.dot(member.astype(bias.dtype), bias, precision="highest")
    # The select keeps the tail's cotangent, which may be NaN, out of that sum.
    return jnp.where(index < ends[-1], spread, 0)
