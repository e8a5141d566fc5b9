"""Inputs, and the right results for them.

Every input element is a hash of its position. NumPy works out which position belongs where, so
the device can compare every element of a result with no communication, no second copy of the
data, and no code in common with what is being checked.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ep.bench._case import Case
from jax_ep.bench._ranks import Ranks

_X, _ROWS, _COTANGENT = 0x243F6A88, 0x13198A2E, 0x299F31D0  # seeds


class MismatchError(Exception):
    """An implementation gave a wrong result."""


def _mix(bits: jax.Array) -> jax.Array:
    bits = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA77)
    return bits ^ (bits >> 16)


def _values(case: Case, seed: int, index: jax.Array) -> jax.Array:
    """float32[N,H]: the rows numbered `index`. Each value is ±[0.5, 1), exact in the dtype."""
    # Rows and columns are hashed apart, because their product can exceed 32 bits.
    row = _mix(index.astype(jnp.uint32) + np.uint32(seed))
    bits = _mix(row[:, None] ^ _mix(lax.iota(jnp.uint32, case.hidden))[None])
    unused = 23 - int(jnp.finfo(case.dtype).nmant)
    sign_and_fraction = np.uint32(0x807FFFFF >> unused << unused)
    return lax.bitcast_convert_type(bits & sign_and_fraction | np.uint32(0x3F000000), jnp.float32)


def _summary(right: jax.Array) -> jax.Array:
    """The number of wrong rows and the first of them. NaN compares false, so it is wrong."""
    wrong = ~right.all(-1)
    return jnp.stack([wrong.sum(), wrong.argmax()])


class Reference:
    """Tokens are numbered rank·T + token, and rows rank·capacity + row."""

    def __init__(self, case: Case, ranks: Ranks) -> None:
        self._case, self._ranks = case, ranks
        ids = case.routing.expert_ids.ravel()
        # Slots start in the order (rank, token, slot), which a stable sort keeps within an expert.
        by_expert = np.argsort(ids, kind="stable")
        destination = case.destinations.ravel()[by_expert]
        token_of_row = np.full((case.ranks, case.capacity), -1, np.int32)
        row_of_slot = np.full(ids.size, -1, np.int32)
        for rank in range(case.ranks):
            slots = by_expert[destination == rank]
            token_of_row[rank, : len(slots)] = slots // case.slots
            row_of_slot[slots] = rank * case.capacity + np.arange(len(slots))
        counts = np.bincount(ids[ids >= 0], minlength=case.ranks * case.local_experts)
        self._counts = counts.reshape(case.ranks, -1)
        self._token_of_row = ranks.put(token_of_row)
        self._row_of_slot = ranks.put(row_of_slot.reshape(case.routing.expert_ids.shape))
        self._tokens = self._numbers(case.tokens)
        self.expert_ids = ranks.put(case.routing.expert_ids)
        self.weights = ranks.put(case.routing.weights)
        # Wrapped once, so that all implementations share the compiled programs.
        self._make = {
            seed: ranks.jit(functools.partial(self._input, seed))
            for seed in (_X, _ROWS, _COTANGENT)
        }
        self._compare_rows = ranks.jit(self._rows_summary)
        self._compare_with_tail = ranks.jit(self._tail_summaries)
        self._compare_rounded = ranks.jit(self._rounded_summary)
        self._compare_quantized = ranks.jit(self._quantized_summary)
        self._compare_combined = ranks.jit(self._combined_summary)
        self._compare_layer = ranks.jit(self._layer_summaries)

    def x(self) -> jax.Array:
        return self._make[_X](self._tokens)

    def cotangent(self) -> jax.Array:
        return self._make[_COTANGENT](self._tokens)

    def rows(self) -> jax.Array:
        """Rows for `combine`. All differ, as experts' outputs do, so no slot passes for another."""
        return self._make[_ROWS](self._numbers(self._case.capacity))

    def slots(self) -> jax.Array:
        """A row for each of a rank's T·K slots."""
        return self._make[_X](self._numbers(self._case.tokens * self._case.slots))

    def check_copy(self, rows: jax.Array) -> None:
        numbers = self._numbers(self._case.tokens * self._case.slots)
        self._report("the copy", self._compare_rows(rows, numbers))

    def check_plan(self, plan: Any) -> None:
        if dropped := int(self._ranks.get(plan.dropped).sum()):
            raise MismatchError(f"dropped {dropped} slots, although the capacity holds them all")
        wrong = np.argwhere(self._ranks.get(plan.counts) != self._counts)
        if len(wrong):
            raise MismatchError(f"wrong count for local expert {wrong[0, 1]} of rank {wrong[0, 0]}")

    def check_dispatch(self, results: tuple[jax.Array, Any]) -> None:
        rows, plan = results
        self.check_plan(plan)
        self._expect("rows", rows, self._case.capacity)
        self._report("rows", self._compare_rows(rows, self._token_of_row))

    def check_dispatch_defaults(self, results: tuple[jax.Array, Any]) -> None:
        rows, plan = results
        self.check_plan(plan)
        self._expect("rows", rows, self._case.ranks * self._case.tokens * self._case.slots)
        summaries = self._compare_with_tail(rows, self._token_of_row)
        for name, summary in zip(("rows", "the tail"), summaries, strict=True):
            self._report(name, summary)

    def check_fp8(self, results: tuple[tuple[jax.Array, jax.Array], Any]) -> None:
        (values, scales), plan = results
        self.check_plan(plan)
        self._expect("values", values, self._case.capacity, jnp.dtype(jnp.float8_e4m3fn))
        self._report("FP8 rows", self._compare_quantized(values, scales, self._token_of_row))

    def check_fp8_cast_back(self, results: tuple[jax.Array, Any]) -> None:
        rows, plan = results
        self.check_plan(plan)
        self._expect("rows", rows, self._case.capacity)
        self._report("FP8 rows", self._compare_rounded(rows, self._token_of_row))

    def check_combine(self, output: jax.Array) -> None:
        self._expect("the output", output, self._case.tokens)
        self._report("the output", self._compare_combined(output, self._row_of_slot, self.weights))

    def check_layer(self, results: tuple[jax.Array, jax.Array, jax.Array]) -> None:
        """Checks the output, and the gradients of x and the weights, with identity experts."""
        self._expect("the output", results[0], self._case.tokens)
        summaries = self._compare_layer(*results, self._tokens, self._row_of_slot, self.weights)
        names = ("the output", "the gradient of x", "the gradient of the weights")
        for name, summary in zip(names, summaries, strict=True):
            self._report(name, summary)

    def _numbers(self, per_rank: int) -> jax.Array:
        numbers = np.arange(self._case.ranks * per_rank, dtype=np.int32)
        return self._ranks.put(numbers.reshape(-1, per_rank))

    def _input(self, seed: int, index: jax.Array) -> jax.Array:
        return _values(self._case, seed, index).astype(self._case.dtype)

    def _rows_summary(self, rows: jax.Array, token_of_row: jax.Array) -> jax.Array:
        right = rows.astype(jnp.float32) == _values(self._case, _X, token_of_row)
        return _summary(right | (token_of_row < 0)[:, None])

    def _tail_summaries(self, rows: jax.Array, token_of_row: jax.Array) -> tuple[jax.Array, ...]:
        real = jnp.arange(len(rows)) < (token_of_row >= 0).sum()
        head = self._rows_summary(rows[: len(token_of_row)], token_of_row)
        return head, _summary((rows == 0) | real[:, None])

    def _quantized_summary(
        self, values: jax.Array, scales: jax.Array, token_of_row: jax.Array
    ) -> jax.Array:
        per_column = jnp.repeat(scales, 128, axis=1)[:, : self._case.hidden]
        return self._rounded_summary(values.astype(jnp.float32) * per_column, token_of_row)

    def _rounded_summary(self, rows: jax.Array, token_of_row: jax.Array) -> jax.Array:
        """`FP8`'s error bound for blocks whose magnitudes are below 1, and the dtype's rounding."""
        expected = _values(self._case, _X, token_of_row)
        slack = (2**-4 + float(jnp.finfo(rows.dtype).eps)) * jnp.abs(expected) + 2**-17
        right = jnp.abs(rows.astype(jnp.float32) - expected) <= slack
        return _summary(right | (token_of_row < 0)[:, None])

    def _combined_summary(
        self, output: jax.Array, row_of_slot: jax.Array, weights: jax.Array
    ) -> jax.Array:
        weights = jnp.where(row_of_slot >= 0, weights, 0)

        def add_slot(k: jax.Array, total: jax.Array) -> jax.Array:
            return total + weights[:, k, None] * _values(self._case, _ROWS, row_of_slot[:, k])

        expected = lax.fori_loop(0, self._case.slots, add_slot, jnp.zeros(output.shape, "float32"))
        return self._sum_summary(output, expected, weights)

    def _layer_summaries(
        self,
        output: jax.Array,
        x_gradient: jax.Array,
        weight_gradient: jax.Array,
        tokens: jax.Array,
        row_of_slot: jax.Array,
        weights: jax.Array,
    ) -> tuple[jax.Array, ...]:
        case, kept = self._case, row_of_slot >= 0
        x, cotangent = _values(case, _X, tokens), _values(case, _COTANGENT, tokens)
        weights = jnp.where(kept, weights, 0)
        total = weights.sum(-1, keepdims=True)
        dot = (x * cotangent).sum(-1, keepdims=True)
        # Rounded products walk at random, and a float32 sum of H terms drifts.
        slack = 2 * float(jnp.finfo(case.dtype).eps) * (jnp.abs(dot) + case.hidden**0.5)
        slack += 4 * case.hidden * float(np.finfo(np.float32).eps)
        right = jnp.where(kept, jnp.abs(weight_gradient - dot) <= slack, weight_gradient == 0)
        return (
            self._sum_summary(output, total * x, weights),
            self._sum_summary(x_gradient, total * cotangent, weights),
            _summary(right),
        )

    def _sum_summary(self, found: jax.Array, expected: jax.Array, weights: jax.Array) -> jax.Array:
        # Terms, partial sums and the total may each be rounded to the dtype.
        info, slots = jnp.finfo(self._case.dtype), self._case.slots
        relative = 2 * float(info.eps) + slots * float(np.finfo(np.float32).eps)
        slack = relative * jnp.abs(weights).sum(-1, keepdims=True) + slots * float(info.tiny)
        return _summary(jnp.abs(found.astype(jnp.float32) - expected) <= slack)

    def _expect(
        self, name: str, array: jax.Array, length: int, dtype: np.dtype | None = None
    ) -> None:
        shape, dtype = (length, self._case.hidden), self._case.dtype if dtype is None else dtype
        if (array.shape[1:], array.dtype) != (shape, dtype):
            raise MismatchError(
                f"{name} must be {dtype}{list(shape)}, found {array.dtype}{list(array.shape[1:])}"
            )

    def _report(self, name: str, summary: jax.Array) -> None:
        wrong, first = self._ranks.get(summary).T
        if wrong.any():
            rank = np.flatnonzero(wrong)[0]
            raise MismatchError(
                f"mismatch in {name} at {wrong.sum()} rows, first at row {first[rank]} of "
                f"rank {rank}"
            )
