"""A placement, and the two things that a rank does with one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ep._common import checks
from jax_ep._placement import pieces, planner, stored, tables
from jax_ep._runtime.group import Group

# 2**32 over the golden ratio. Its multiples fall evenly over any run of tokens.
_GOLDEN = np.uint32(2654435769)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """Which rank holds which expert. A pytree of arrays, made by `plan` or `from_json`.

    Each rank is the home of L experts and has `spare` more replicas. Parameters and optimiser
    state exist only at home, as [R·L, ...] in the order of `experts[:, :L]`. Placements with the
    same E, R and `spare` have the same shapes, so one compiled program serves them all:

    ```python
    ids = placement.route(expert_ids, group=group)
    n = placement.num_replicas
    rows, plan = dispatch(x, ids, group=group, num_experts=n, capacity_factor=2, zero_tail=False)
    rows = grouped_matmul(rows, placement.replicate(w, group=group), plan.group_sizes)
    ```

    Attributes:
      experts: int32[R, L + spare], the expert of each replica. It is -1 for an unused spare, and
        E or more for a home that pads E up to R·L.
      shares: float32[R, L + spare], the part of its expert's tokens that each replica gets.
      num_experts: E.
    """

    experts: Any
    shares: Any
    _nodes: Any = dataclasses.field(repr=False)
    _order: Any = dataclasses.field(repr=False)
    _bounds: Any = dataclasses.field(repr=False)
    _copies: Any = dataclasses.field(repr=False)
    num_experts: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(
        cls,
        loads: ArrayLike,
        num_ranks: int,
        *,
        spare: int = 1,
        nodes: Iterable[Hashable] | None = None,
    ) -> Placement:
        """Evens out the ranks' loads, on the host. The same arguments give the same placement.

        Args:
          loads: [samples, E] or [E], the rows that each expert got from all ranks, in any unit.
            Give several steps apart, not their sum: the planner then also pairs experts that are
            busy at different times.
          num_ranks: R.
          spare: the replicas that each rank holds beyond its own L experts.
          nodes: a label for each rank's node; all in one by default. An expert keeps its home in
            the node of rank e // L unless the balance needs it elsewhere, and tokens prefer the
            replicas in their own node.
        """
        ranks = checks.integer("num_ranks", num_ranks, 1, tables.MAX_EXPERTS)
        measured = _checked_loads(loads)
        spare = checks.integer("spare", spare, 0, measured.shape[1])
        numbers = np.zeros(ranks, np.int64) if nodes is None else _numbered(nodes, ranks)
        return cls._of(measured.shape[1], *planner.plan(measured, numbers, spare), numbers)

    @classmethod
    def from_json(cls, text: str | bytes) -> Placement:
        """Reads what `to_json` wrote, in this or any earlier release."""
        num_experts, experts, shares, nodes = stored.parse(text)
        return cls._of(num_experts, experts, shares, _numbered(nodes, len(nodes)))

    @classmethod
    def _of(cls, count: int, experts: Any, shares: Any, nodes: Any) -> Placement:
        # Rounded first, so that a stored placement gets the very same tables.
        shares = shares.astype(np.float32)
        routes = tables.routes(experts, shares.astype(np.float64), nodes)
        copies = tables.copies(experts, -(-count // len(experts)))
        return cls(experts.astype(np.int32), shares, nodes.astype(np.int32), *routes, copies, count)

    def to_json(self) -> str:
        """The placement as text, with a format version."""
        self._check_single("to_json")
        arrays = map(np.asarray, (self.experts, self.shares, self._nodes))
        return stored.dump(self.num_experts, *arrays)

    @property
    def num_ranks(self) -> int:
        return self.experts.shape[-2]

    @property
    def spare(self) -> int:
        return self.experts.shape[-1] - self._homes

    @property
    def num_replicas(self) -> int:
        """R·(L + spare): the `num_experts` to dispatch routed ids with."""
        return self.num_ranks * self.experts.shape[-1]

    @property
    def _homes(self) -> int:
        return -(-self.num_experts // self.num_ranks)

    def route(self, expert_ids: ArrayLike, *, group: Group) -> jax.Array:
        """Turns a rank's [T, K] expert ids into int32 replica ids. Masked ids become -1.

        The replica depends only on the expert, the rank and the token's index.
        """
        self._check_call("route", group)
        ids = checks.expert_ids(expert_ids)
        rank = jax.lax.axis_index(group._axis)
        tokens = (rank * len(ids) + jnp.arange(len(ids))).astype(jnp.uint32)
        parts = (tokens * _GOLDEN >> 32 - tables.BITS).astype(jnp.int32)
        valid = (ids >= 0) & (ids < self.num_experts)
        keys = (jnp.where(valid, ids, 0) << tables.BITS) + parts[:, None]
        bounds = jnp.asarray(self._bounds)[rank]
        found = jnp.searchsorted(bounds, keys, side="right", method="scan_unrolled")
        return jnp.where(valid, jnp.asarray(self._order)[found], -1)

    def replicate(self, weights: Any, *, group: Group) -> Any:
        """Appends the spares to a rank's weights: a pytree of [L, ...] -> [L + spare, ...].

        The gradient of every replica is summed into its home, in a fixed order. An array that
        already has its spares is returned as it is.
        """
        self._check_call("replicate", group)
        homes, spare = self._homes, self.spare
        pick = functools.partial(
            pieces.copied, copies=jnp.asarray(self._copies), longest=group.size - 1
        )

        def extend(own: Any) -> jax.Array:
            if np.shape(own)[:1] == (homes + spare,):
                return own
            if np.shape(own)[:1] != (homes,):
                raise ValueError(
                    f"replicate expected one rank's weights, of shape [{homes}, ...], found "
                    f"{np.shape(own)}. Split their first axis over {group._axis!r}."
                )
            return jnp.concatenate([own, pieces.rearranged(own[:spare], group._axis, pick)])

        return jax.tree.map(extend, weights)

    def _check_call(self, op: str, group: Any) -> None:
        if not isinstance(group, Group):
            raise TypeError(
                f"{op} expected group to be a jax_ep.Group, found {type(group).__name__}. "
                "Pass the group that you dispatch on."
            )
        group._check_call(op)
        self._check_single(op)
        if self.num_ranks != group.size:
            raise ValueError(
                f"{op} expected a placement for the group's {group.size} ranks, found one for "
                f"{self.num_ranks}. Plan one for this group, and pass it to every rank whole."
            )

    def _check_single(self, op: str) -> None:
        if self.experts.ndim != 2:
            raise ValueError(
                f"{op} expected one placement, found a stack of shape {self.experts.shape[:-2]}. "
                "Take one layer's, with scan or jax.tree.map."
            )


def _checked_loads(loads: Any) -> np.ndarray:
    if isinstance(loads, jax.core.Tracer):
        raise TypeError("expected concrete loads, found a tracer. Plan outside jit, between steps.")
    array = np.asarray(loads)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"expected loads to be numbers, found {array.dtype}. Pass row counts.")
    if array.ndim not in (1, 2) or not array.size or array.shape[-1] > tables.MAX_EXPERTS:
        raise ValueError(
            f"expected loads of shape [samples, E] or [E], with E from 1 to {tables.MAX_EXPERTS}, "
            f"found {array.shape}. Pass one layer's loads, of at least one step."
        )
    array = np.atleast_2d(array).astype(np.float64)
    if (bad := np.argwhere(~np.isfinite(array) | (array < 0))).size:
        raise ValueError(
            f"expected finite loads of 0 or more, found {array[*bad[0]]} for expert {bad[0, 1]}. "
            "Pass row counts."
        )
    return array


def _numbered(nodes: Any, ranks: int) -> np.ndarray:
    """Labels as numbers from 0, in order of their first rank."""
    if not isinstance(nodes, Iterable):
        raise TypeError(
            f"expected nodes to be a sequence, found {nodes!r}. Pass a label for each rank."
        )
    labels = nodes.tolist() if isinstance(nodes, np.ndarray | jax.Array) else list(nodes)
    if len(labels) != ranks:
        raise ValueError(
            f"expected a node for each of the {ranks} ranks, found {len(labels)}. "
            "Pass one label per rank, in the group's order."
        )
    return np.unique([labels.index(label) for label in labels], return_inverse=True)[1]
