"""The static description of an exchange, which primitives and backends share."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jax_ep._common import checks

if TYPE_CHECKING:
    from jax_ep._runtime.group import Group

# For remat policies such as jax.checkpoint_policies.save_only_these_names.
PLAN_NAME = "jax_ep_plan"
ROWS_NAME = "jax_ep_rows"
OUTPUT_NAME = "jax_ep_output"

PLAN_ARRAYS = 7  # as in plan_types
MAX_ARRAYS = 6  # in one dispatch; kMaxArrays in csrc
# The matmul kernels copy rows that do not come in whole tiles, which matters beyond a few rows.
_TILE, _FEW_ROWS = 128, 4096


@dataclasses.dataclass(frozen=True)
class Spec:
    """A plan's options. They are equal on all ranks."""

    group: Group
    num_experts: int
    capacity: int
    alignment: int
    mode: str
    zero_tail: bool
    overlapped: bool = False  # set by `overlap`, for one exchange and its derivatives
    # Only a warning reads this, so plans that differ in nothing else are of one type.
    default_capacity: bool = dataclasses.field(default=False, compare=False)

    @property
    def local_experts(self) -> int:
        return experts_per_rank(self.num_experts, self.group.size)


@dataclasses.dataclass(frozen=True)
class Cast:
    """What happens to a dispatch's first array, which crosses as FP8 values and scales."""

    quantize: bool  # the operand is [T, H] in `dtype`, in place of those two
    dequantize: bool  # the result is [capacity, H] in `dtype`, in place of those two
    power_of_two: bool
    dtype: jnp.dtype

    @property
    def operands(self) -> int:
        return 1 if self.quantize else 2

    @property
    def results(self) -> int:
        return 1 if self.dequantize else 2


@dataclasses.dataclass(frozen=True)
class PayloadSpec:
    """The arrays of one dispatch."""

    per_slot: tuple[bool, ...]  # for each operand: [T, K] to [capacity], and not tokens to rows
    cast: Cast | None = None


class Routes(NamedTuple):
    """What an exchange needs of a plan. Its size does not grow with the number of ranks."""

    ranks: jax.Array  # int32[T, K]: the rank that holds each slot's row; -1 if masked or dropped
    rows: jax.Array  # int32[T, K]: the row's index there; -1 likewise
    # int32[2L + 2]: where each local group starts, where the tail starts, each group's count,
    # and a fingerprint of all ranks' counts (0 on the xla backend).
    bounds: jax.Array

    def per_slot(self) -> Routes:
        """The same routes with each slot as a token of its own."""
        *ranks, tokens, slots = self.rows.shape
        shape = (*ranks, tokens * slots, 1)
        return Routes(self.ranks.reshape(shape), self.rows.reshape(shape), self.bounds)


def experts_per_rank(num_experts: int, num_ranks: int) -> int:
    return -(-num_experts // num_ranks)


def plan_types(tokens: int, slots: int, local_experts: int) -> list[jax.ShapeDtypeStruct]:
    """One rank's counts, group_sizes, kept, dropped and routes."""
    per_expert = jax.ShapeDtypeStruct((local_experts,), jnp.int32)
    per_slot = jax.ShapeDtypeStruct((tokens, slots), jnp.int32)
    kept = jax.ShapeDtypeStruct((tokens, slots), jnp.bool_)
    dropped = jax.ShapeDtypeStruct((), jnp.int32)
    bounds = jax.ShapeDtypeStruct((2 * local_experts + 2,), jnp.int32)
    return [per_expert, per_expert, kept, dropped, per_slot, per_slot, bounds]


def plan_scratch_words(slots: int, experts: int) -> int:
    """The int32 words that the cuda backend's planning works in, for T·K slots and R·L experts.

    Three per expert are needed in any case. Each further one lets one more warp count a segment
    of the slots, which pays up to a few dozen segments.
    """
    return (3 + min(max(slots // 512, 1), 64)) * experts


def worst_case_rows(tokens: int, slots: int, local_experts: int, alignment: int) -> int:
    """The rows that hold `slots` slots of each of `tokens` tokens, however they are padded."""
    rows = tokens * slots + local_experts * (alignment - 1)
    return -(-rows // alignment) * alignment


def resolve_capacity(
    capacity: int | None,
    *,
    num_ranks: int,
    tokens: int,
    slots: int,
    num_experts: int,
    alignment: int,
    unique_ids: bool,
    capacity_factor: float | None = None,
) -> int:
    """Checks the capacity, or gives the factor's, or with neither the one that drops nothing."""
    local_experts = experts_per_rank(num_experts, num_ranks)
    worst = worst_case_rows(num_ranks * tokens, slots, local_experts, alignment)
    if worst > checks.INT32_MAX:
        raise ValueError(
            f"expected R·T·K plus padding below 2**31, as rows are counted in int32, found {worst} "
            f"(R={num_ranks}, T={tokens}, K={slots}, alignment={alignment}). Use fewer tokens."
        )
    if checks.flag("unique_ids", unique_ids):
        distinct = min(slots, local_experts)
        worst = worst_case_rows(num_ranks * tokens, distinct, local_experts, alignment)
    if capacity is not None:
        if capacity_factor is not None:
            raise ValueError(
                f"expected capacity or capacity_factor, found both ({capacity} and "
                f"{capacity_factor}). Leave one out."
            )
        return checks.integer("capacity", capacity, 0)
    if capacity_factor is None or (
        isinstance(capacity_factor, float) and capacity_factor == math.inf
    ):
        return worst
    checks.positive("capacity_factor", capacity_factor)
    wanted = float(capacity_factor) * num_ranks * tokens * slots * local_experts / num_experts
    rows = math.ceil(min(wanted, worst))
    if rows > _FEW_ROWS:
        rows += -rows % _TILE
    return min(worst, worst_case_rows(rows, 1, local_experts, alignment))
