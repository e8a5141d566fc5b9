"""Runs a function of one rank's tokens on global arrays, or inside the caller's own map.

Every mesh axis is made manual, since XLA cannot partition an exchange or a grouped matmul.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ep._common import axes, compat
from jax_ep._common.axes import Axes
from jax_ep._runtime.group import Group

# (tokens as [T, ...] arrays, parameters, axes) -> ([T, H], statistics reduced over those axes)
# In place of [T, H] it may give a list: that, then [T, N] arrays that are no partial sums.
PerRank = Callable[[Sequence[jax.Array], Any, Axes], tuple[Any, Any]]


def is_inside(group: Group) -> bool:
    """Whether the caller has mapped over the group's ranks already."""
    bound = [axis for axis in group._axes if axes.is_bound(axis)]
    if bound:
        group._check_call("moe")
    return bool(bound)


@dataclasses.dataclass(frozen=True)
class Sharded:
    """A per-rank function, with the specs of what it takes.

    `specs` has one for each parameter. The function's output is summed over the axes that they
    name beside the group's. Tokens are padded with -1 if they are integers, and else with zero.
    """

    function: PerRank
    group: Group
    specs: Any
    token_spec: P | None

    def __call__(self, tokens: Sequence[jax.Array], params: Any) -> tuple[jax.Array, Any]:
        x, inside = tokens[0], is_inside(self.group)
        self._check_axes(x)
        self._check_tensor_ranks_agree(tokens)
        if not x.size:
            # XLA's partitioner crashes on empty arrays, so one masked token stands in.
            one = [jnp.full((1, a.shape[-1]), _padding(a), a.dtype) for a in tokens]
            y, stats = dataclasses.replace(self, token_spec=P())(one, params)
            return jax.tree.map(
                lambda a: jnp.zeros_like(x, a.dtype, shape=(*x.shape[:-1], a.shape[-1])), y
            ), stats
        replicated = self._replicated_axes(tokens) if inside else ()
        if self.group._topology.local:
            if inside:
                return self._on_rank(tokens, params, replicated, ())
            return jax.jit(self._under_vmap)(tokens, params)
        mesh: Any = self.group._mesh
        context = jax.sharding.get_abstract_mesh()
        if context.shape_tuple == mesh.shape_tuple and context.axis_types != mesh.axis_types:
            mesh = context  # The caller is within a shard_map or auto_axes.
        free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
        if not free:
            return self._on_rank(tokens, params, replicated, ())
        if mesh.manual_axes:
            compat.mend_nested_shard_map()
        spec = self._split_tokens(x, mesh, free)
        split = axes.named_in(spec)
        if not inside:
            replicated = tuple(axis for axis in self.group._axes if axis not in split)
        specs = [spec] * len(tokens), jax.tree.map(lambda s: axes.restricted(s, free), self.specs)
        mapped = jax.shard_map(
            lambda tokens, params: self._on_rank(tokens, params, replicated, split),
            mesh=mesh,
            in_specs=specs,
            out_specs=(spec, P()),
            axis_names=frozenset(free if mesh.manual_axes else ()),
            check_vma=self._checks_variance(mesh),
        )

        def reshard(array: jax.Array, spec: P) -> jax.Array:
            wanted = NamedSharding(mesh, axes.restricted(spec, mesh.explicit_axes))
            return jax.sharding.reshard(array, wanted) if mesh.explicit_axes else array

        # Jitted, because an eager shard_map compiles every operation by itself.
        program = jax.jit(lambda *arrays: mapped(*jax.tree.map(reshard, arrays, specs)))
        return program(list(tokens), params)

    @property
    def _tensor_axes(self) -> Axes:
        named = {axis for spec in jax.tree.leaves(self.specs) for axis in axes.named_in(spec)}
        return axes.ordered(named - set(self.group._axes))

    def _check_axes(self, x: jax.Array) -> None:
        spec, mesh = self.token_spec or P(), self.group._mesh
        known = self.group._axes if mesh is None else mesh.axis_names
        for axis in (*self._tensor_axes, *axes.named_in(spec)):
            if axis not in known and not axes.is_bound(axis):
                raise ValueError(
                    f"expected the layer's specs to name axes of the group's mesh, {known}, found "
                    f"{axis!r}. Make the group on the whole mesh."
                )
        if len(spec) >= x.ndim or set(axes.named_in(spec)) & set(self._tensor_axes):
            raise ValueError(
                f"expected token_spec to split only the leading axes of x, {x.shape[:-1]}, and not "
                f"over a tensor axis, {self._tensor_axes}; found {spec}. Leave those out."
            )

    def _check_tensor_ranks_agree(self, tokens: Sequence[jax.Array]) -> None:
        # An all_gather's result varies too, by its type, so a token_spec is taken at its word.
        if self.token_spec is not None:
            return
        varying = frozenset().union(*map(axes.varying, tokens))
        if wrong := tuple(axis for axis in self._tensor_axes if axis in varying):
            raise ValueError(
                f"expected all ranks along the tensor axes {wrong} to hold the same tokens, since "
                "their outputs are added up; found x, its routing or its mask varying over them. "
                'Gather the tokens with all_gather(..., to="invarying"). If they are the same '
                "already, say so with a MoEOptions(token_spec=...) that names only the axes that "
                "split them."
            )

    def _checks_variance(self, mesh: Any) -> bool:
        if mesh.manual_axes:
            return all(map(axes.is_checked, mesh.manual_axes))
        if self.token_spec is None:
            return True
        # An axis that is left out may be a vmap's spmd_axis_name, under which the check fails.
        named = {*self.group._axes, *self._tensor_axes, *axes.named_in(self.token_spec)}
        return named >= set(mesh.axis_names)

    def _replicated_axes(self, tokens: Sequence[jax.Array]) -> Axes:
        """Inside the caller's map: the group's axes along which all ranks hold the same tokens."""
        varying = frozenset().union(*map(axes.varying, tokens))
        if self.token_spec is None:
            return tuple(a for a in self.group._axes if a not in varying and axes.is_checked(a))
        same = tuple(a for a in self.group._axes if a not in axes.named_in(self.token_spec))
        if wrong := tuple(axis for axis in same if axis in varying):
            raise ValueError(
                f"expected all ranks along {wrong} to hold the same tokens, as token_spec="
                f"{self.token_spec} says, found x, its routing or its mask varying over them. Name "
                "those axes in token_spec, or leave it None."
            )
        return same

    def _split_tokens(self, x: jax.Array, mesh: Any, free: Axes) -> P:
        if self.token_spec is not None:
            return axes.restricted(self.token_spec, free)
        usable = [axis for axis in free if axis not in self._tensor_axes]
        typed = axes.restricted(jax.typeof(x).sharding.spec, usable)
        entries = axes.entries(typed, x.ndim)[:-1]
        for axis in usable:
            for i, entry in enumerate(entries if axis in mesh.auto_axes else ()):
                if x.shape[i] % math.prod(mesh.shape[a] for a in (*entry, axis)) == 0:
                    entries[i] += (axis,)
                    break
        return P(*(entry or None for entry in entries))

    def _on_rank(
        self, tokens: Sequence[jax.Array], params: Any, replicated: Axes, split: Axes
    ) -> tuple[jax.Array, Any]:
        shape = tokens[0].shape[:-1]
        if replicated:
            rank, ranks = jax.lax.axis_index(replicated), jax.lax.axis_size(replicated)
            tokens = [_shares(array, ranks)[rank] for array in tokens]
        else:
            tokens = [_shares(array, 1)[0] for array in tokens]
        y, stats = self.function(tokens, params, axes.ordered((*self.group._axes, *split)))
        (y, *others), tree = jax.tree.flatten(y)
        y = tree.unflatten([axes.total(y, self._tensor_axes), *others])
        if replicated:
            to = "invarying" if axes.is_checked(replicated[0]) else "varying"
            y = jax.lax.all_gather(y, replicated, to=to)
        return _joined(y, shape), stats

    def _under_vmap(self, tokens: Sequence[jax.Array], params: Any) -> tuple[jax.Array, Any]:
        ranks, axis = self.group.size, self.group._axis

        def stack(array: jax.Array, spec: P) -> jax.Array:
            split = axis in axes.named_in(spec)
            return array.reshape(ranks, len(array) // ranks, *array.shape[1:]) if split else array

        in_axes = jax.tree.map(lambda spec: 0 if axis in axes.named_in(spec) else None, self.specs)
        y, stats = jax.vmap(
            lambda tokens, params: self._on_rank(tokens, params, (), ()),
            in_axes=(0, in_axes),
            out_axes=(0, None),
            axis_name=axis,
        )([_shares(array, ranks) for array in tokens], jax.tree.map(stack, params, self.specs))
        return _joined(y, tokens[0].shape[:-1]), stats


def _padding(tokens: jax.Array) -> int:
    return -1 if jnp.issubdtype(tokens.dtype, jnp.integer) else 0


def _shares(tokens: jax.Array, count: int) -> jax.Array:
    """[..., N] -> [count, T, N], padded with masked tokens."""
    total, width = math.prod(tokens.shape[:-1]), tokens.shape[-1]
    each = -(-total // count)
    padding = (0, count * each - total), (0, 0)
    padded = jnp.pad(tokens.reshape(total, width), padding, constant_values=_padding(tokens))
    return padded.reshape(count, each, width)


def _joined(shares: Any, shape: tuple[int, ...]) -> Any:
    def join(array: jax.Array) -> jax.Array:
        width = array.shape[-1]
        return array.reshape(-1, width)[: math.prod(shape)].reshape(*shape, width)

    return jax.tree.map(join, shares)
