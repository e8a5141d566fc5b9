"""The two-layer network that experts are, as a function of one rank's parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_ep._experts import activation as real_rows
from jax_ep._experts import lora
from jax_ep._experts.matmul import without_tails

Params = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class FeedForward:
    """Takes w_in [H, 2 or 1, F] and w_out [F, H], and perhaps b_in [2 or 1, F] and b_out [H]."""

    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    gated: bool | Callable[[jax.Array, jax.Array], jax.Array] = True
    tensor_axis: str | None = None  # F is split over it, so results are partial sums.
    hidden_names: tuple[str, ...] = ("jax_ep_hidden",)  # Of the first product, for remat policies.

    def dense(self, params: Params, x: jax.Array) -> jax.Array:
        """For a shared expert, which has no biases."""
        h = lora.project(jnp.matmul, x, params, "w_in")

        # Recomputed, so that the backward pass keeps h and none of its float32 intermediates.
        @jax.checkpoint
        def activate(h: jax.Array) -> jax.Array:
            parts = jnp.split(h.astype(jnp.float32), self.parts, axis=-1)
            return self._activate(*parts).astype(h.dtype)

        return lora.project(jnp.matmul, activate(h), params, "w_out")

    def __call__(self, params: Params, rows: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """With a leading axis of experts on each parameter. The tail may hold anything."""
        matmul = functools.partial(without_tails, group_sizes=group_sizes)
        h = lora.project(matmul, rows, params, "w_in")
        if "b_in" in params:
            h += _bias_of_rows(jax.lax.collapse(params["b_in"], 1), group_sizes, len(rows))
        h = functools.reduce(checkpoint_name, self.hidden_names, h)
        h = real_rows.apply(self._activate, self.parts, h, group_sizes.sum())
        y = lora.project(matmul, h, params, "w_out")
        if "b_out" in params:
            bias = params["b_out"]
            if self.tensor_axis is not None:
                bias = jnp.where(jax.lax.axis_index(self.tensor_axis) == 0, bias, 0)
            y += _bias_of_rows(bias, group_sizes, len(rows))
        return y

    @property
    def parts(self) -> int:
        return 2 if self.gated else 1

    def _activate(self, first: jax.Array, *up: jax.Array) -> jax.Array:
        if callable(self.gated):
            return self.gated(first, *up)
        return self.activation(first) * up[0] if self.gated else self.activation(first)


def _bias_of_rows(bias: jax.Array, group_sizes: jax.Array, rows: int) -> jax.Array:
    """[L, N] -> [rows, N]. A matmul, whose gradient is summed in float32 and in a fixed order."""
    index, ends = jnp.arange(rows)[:, None], jnp.cumsum(group_sizes)
    member = (index >= ends - group_sizes) & (index < ends)
    spread = jnp.dot(member.astype(bias.dtype), bias, precision="highest")
    # The select keeps the tail's cotangent, which may be NaN, out of that sum.
    return jnp.where(index < ends[-1], spread, 0)
