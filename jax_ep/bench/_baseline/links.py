"""The baseline's ways to move rows that are sorted by expert between the ranks and back."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep.bench._ranks import AXIS


class Routes(NamedTuple):
    """`sorted` is a rank's slots in the order of their experts."""

    counts: jax.Array  # [R,R,L]: slots by source, destination and local expert
    source: jax.Array  # [capacity]: the rank that each row comes from
    position: jax.Array  # [capacity]: and its place in that rank's `sorted`
    real: jax.Array  # bool[capacity]
    destination: jax.Array  # [T·K]: the rank that each of `sorted` goes to
    row: jax.Array  # [T·K]: and its row there


class Exchange(Protocol):
    def send(self, sorted_rows: jax.Array, routes: Routes) -> jax.Array:
        """[T·K,H] -> [capacity,H]: the exchange, then the sort into expert order."""

    def fetch(self, rows: jax.Array, routes: Routes) -> jax.Array:
        """[capacity,H] -> [T·K,H]: the way back."""


def take(rows: jax.Array, index: jax.Array) -> jax.Array:
    # Clipping is what XLA's gather does anyway; the default mode would add a select.
    return rows.at[index].get(mode="clip")


def starts(sizes: jax.Array, axis: int = 0) -> jax.Array:
    return jnp.cumsum(sizes, axis, dtype=sizes.dtype) - sizes


def link_copy(rows: jax.Array) -> jax.Array:
    # XLA would otherwise drop the copy and fuse both sorts into one gather, as no link allows.
    one = lax.optimization_barrier(jnp.ones((), rows.dtype))
    return lax.optimization_barrier(lax.optimization_barrier(rows) * one)


class Copy:
    """For ranks on one device: one copy of exactly the rows that are sent stands for the link."""

    def send(self, sorted_rows: jax.Array, routes: Routes) -> jax.Array:
        return self._read(link_copy(sorted_rows), routes.source, routes.position)

    def fetch(self, rows: jax.Array, routes: Routes) -> jax.Array:
        return link_copy(self._read(rows, routes.destination, routes.row))

    def _read(self, rows: jax.Array, rank: jax.Array, index: jax.Array) -> jax.Array:
        everyone = lax.all_gather(rows, AXIS, tiled=True)  # under vmap, only a reshape
        return take(everyone, rank * len(rows) + index)


class Ragged:
    """For real ranks: `lax.ragged_all_to_all`, with one slice for each pair of ranks."""

    def send(self, sorted_rows: jax.Array, routes: Routes) -> jax.Array:
        me, sizes = lax.axis_index(AXIS), routes.counts.sum(-1)
        received = self._all_to_all(sorted_rows, len(routes.source), sizes, me)
        return take(received, self._arrival(routes))

    def fetch(self, rows: jax.Array, routes: Routes) -> jax.Array:
        me, sizes = lax.axis_index(AXIS), routes.counts.sum(-1)
        index = jnp.arange(len(rows), dtype=jnp.int32)
        inverse = jnp.zeros_like(index).at[self._arrival(routes)].set(index, unique_indices=True)
        return self._all_to_all(take(rows, inverse), len(routes.row), sizes.T, me)

    def _arrival(self, routes: Routes) -> jax.Array:
        """Each row's place among the received rows. The tail stays where it is."""
        me, sizes = lax.axis_index(AXIS), routes.counts.sum(-1)
        shift = (starts(sizes, 0) - starts(sizes, 1))[:, me]
        index = jnp.arange(len(routes.source), dtype=jnp.int32)
        return jnp.where(routes.real, routes.position + shift[routes.source], index)

    def _all_to_all(
        self, rows: jax.Array, length: int, sizes: jax.Array, me: jax.Array
    ) -> jax.Array:
        """Rank s sends its next sizes[s,d] rows to rank d, which packs them in the order of s."""
        sizes = sizes.astype(jnp.int32)
        output = jnp.zeros((length, rows.shape[1]), rows.dtype)
        offsets, remote_offsets = starts(sizes, 1)[me], starts(sizes, 0)[me]
        return lax.ragged_all_to_all(
            rows, output, offsets, sizes[me], remote_offsets, sizes[:, me], axis_name=AXIS
        )


@dataclasses.dataclass
class Padded(Ragged):
    """For CPU meshes, where `ragged_all_to_all` has no lowering."""

    width: int  # the most rows that any rank sends to any rank

    def _all_to_all(
        self, rows: jax.Array, length: int, sizes: jax.Array, me: jax.Array
    ) -> jax.Array:
        # Both gathers fuse with the sorts next to them, so only the padding costs extra.
        padded = take(rows, starts(sizes[me])[:, None] + jnp.arange(self.width))
        received = lax.all_to_all(padded, AXIS, 0, 0).reshape(-1, rows.shape[1])
        source = jnp.repeat(jnp.arange(len(sizes)), sizes[:, me], total_repeat_length=length)
        within = jnp.arange(length) - starts(sizes[:, me])[source]
        return take(received, source * self.width + within)
