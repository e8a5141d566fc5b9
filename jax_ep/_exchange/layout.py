"""What a routing asks of each rank and expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ep._common import checks
from jax_ep._exchange.spec import experts_per_rank


class DispatchLayout(NamedTuple):
    token_in_rank: jax.Array  # bool[T, R]
    tokens_per_rank: jax.Array  # int32[R]
    tokens_per_expert: jax.Array  # int32[E]


def dispatch_layout(expert_ids: ArrayLike, num_experts: int, num_ranks: int) -> DispatchLayout:
    """Counts this rank's tokens by destination, with no communication.

    A token counts once per rank: choices on ranks 3, 3, 4 go to ranks {3, 4}. An expert counts
    every slot that names it. Ids outside [0, num_experts) count nowhere.

    Returns:
      A named tuple of `token_in_rank` (bool[T, R]), `tokens_per_rank` (int32[R]) and
      `tokens_per_expert` (int32[E]).
    """
    ids = checks.expert_ids(expert_ids)
    num_experts = checks.integer("num_experts", num_experts, 1)
    num_ranks = checks.integer("num_ranks", num_ranks, 1)
    valid = (ids >= 0) & (ids < num_experts)
    ranks = jnp.where(valid, ids // experts_per_rank(num_experts, num_ranks), -1)
    every = jnp.arange(num_ranks, dtype=jnp.int32)[None, None]
    token_in_rank = (ranks[:, :, None] == every).any(axis=1)
    per_expert = jnp.zeros(num_experts, jnp.int32)
    per_expert = per_expert.at[jnp.where(valid, ids, num_experts)].add(1, mode="drop")
    return DispatchLayout(token_in_rank, token_in_rank.sum(axis=0, dtype=jnp.int32), per_expert)
