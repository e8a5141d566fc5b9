"""What a published MoE layer computes, apart from its weights."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_ep._moe.router import Router


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A layer's sizes and functions, under the names of the arguments that take them.

    `weights_first` belongs to `MoEOptions`, the fields from `top_k` to `group_score` make up
    `router`, and the rest are those of `nn.MoE`.
    """

    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    gated: bool | Callable[[jax.Array, jax.Array], jax.Array] = True
    use_bias: bool = False
    selection_bias: bool = False
    shared_intermediate: int = 0
    shared_gate: bool = False
    latent: int | None = None
    weights_first: bool = False

    @property
    def router(self) -> Router:
        names = {field.name for field in dataclasses.fields(Router)} & vars(self).keys()
        return Router(**{name: getattr(self, name) for name in names})

    @property
    def width(self) -> int:
        """Of the rows that travel to the routed experts."""
        return self.latent or self.hidden


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """A class, so that layers with equal settings compare equal and share their programs."""

    limit: float
    alpha: float = 1.0
    offset: float = 0.0

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate, self.limit)
        up = jnp.maximum(jnp.minimum(up, self.limit), -self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + self.offset)


def squared_relu(x: jax.Array) -> jax.Array:
    positive = jnp.maximum(x, 0.0)
    return positive * positive
