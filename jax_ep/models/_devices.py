"""Reads layers' parameters onto the devices, a part of one rank's share at a time."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_ep._runtime.group import Group
from jax_ep.models import _host
from jax_ep.models._checkpoint import Checkpoint
from jax_ep.models._layout import Layout, Parameter
from jax_ep.models._quantized import Dequantized, Tensor

Path = tuple[str, ...]
Cut = Any  # A slice for each axis.

_PARTS_OF_A_SHARE = 4  # The transfer to an accelerator makes a copy of its own on the host.


class Reader:
    """Arrays are [layers, rows, ...] in here. A parameter that is not the experts' has one row.

    `homes` is [layers, R·L]: the expert in each row, or E or more for padding.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layout: Layout,
        indices: Sequence[int],
        homes: np.ndarray,
        group: Group,
        stack: bool,
    ) -> None:
        if not isinstance(group._mesh, Mesh | None):
            raise ValueError(
                "expected a group with devices to load onto, found one on an AbstractMesh. Make "
                "it on a Mesh."
            )
        self._checkpoint, self._layout, self._indices = checkpoint, layout, indices
        self._homes, self._mesh, self._ranks, self._stack = homes, group._mesh, group.size, stack
        self._rows: Sequence[int] = range(homes.shape[1])
        if self._mesh is not None:
            split = NamedSharding(self._mesh, PartitionSpec(group._axis))
            own = split.addressable_devices_indices_map(homes.shape[1:]).values()
            self._rows = sorted({row for index in own if index for row in self._rows[index[0]]})

    def stored_dtypes(self) -> dict[Path, np.dtype | None]:
        """None if quantised. This opens every file, so that a fault shows before the long part."""
        dtypes: dict[Path, np.dtype | None] = {}
        for parameter in self._layout.parameters:
            experts = [
                (layer, expert)
                for layer in range(len(self._indices))
                for _, expert in self._experts(parameter, layer, self._rows)
            ]
            # A process may hold nothing but padding.
            tensors = [t for at in experts or [(0, 0)] for t in self._tensors(parameter, *at)]
            found = {tensor.dtype for tensor in tensors if not isinstance(tensor, Dequantized)}
            quantized = any(isinstance(tensor, Dequantized) for tensor in tensors)
            widest = found.pop() if len(found) == 1 else np.dtype(np.float32)
            dtypes[parameter.path] = None if quantized else widest
        return dtypes

    def read(
        self, dtypes: Mapping[Path, DTypeLike], specs: Mapping[Path, PartitionSpec]
    ) -> dict[Path, jax.Array]:
        from tqdm import tqdm

        total = sum(
            len([*self._experts(p, layer, self._rows)])
            * math.prod(p.shape)
            * np.dtype(dtypes[p.path]).itemsize
            for p in self._layout.parameters
            for layer in range(len(self._indices))
        )
        what = f"{len(self._indices)} layers" if self._stack else f"layer {self._indices[0]}"
        # Left out otherwise, since it would override TQDM_DISABLE.
        quiet: Any = {"disable": True} if jax.process_index() else {}
        bar = tqdm(None, f"Loading {what}", total, False, unit="B", unit_scale=True, **quiet)
        # Shards are put together on single devices, which a mesh in the context would forbid.
        with bar, jax.set_mesh(None):
            return {
                p.path: self._array(p, np.dtype(dtypes[p.path]), specs[p.path], bar.update)
                for p in self._layout.parameters
            }

    def _array(
        self, parameter: Parameter, dtype: np.dtype, spec: PartitionSpec, done: Callable[[int], Any]
    ) -> jax.Array:
        count = self._homes.shape[1] if parameter.routed else 1
        shape = (count, *parameter.shape) if parameter.routed else parameter.shape
        if self._mesh is None:
            whole: dict[Any, Cut] = {None: (slice(None),) * len(parameter.shape)}
            return self._shards(parameter, dtype, range(count), whole, done)[None]
        sharding = NamedSharding(self._mesh, spec)
        cuts: dict[range, dict[Any, Cut]] = collections.defaultdict(dict)
        owners: Mapping[Any, Any] = sharding.addressable_devices_indices_map(shape)
        for device, index in owners.items():
            rows, *cut = index if parameter.routed else (slice(None), *index)
            cuts[range(count)[rows]][device] = tuple(cut)
        shards = [
            shard
            for rows, own in cuts.items()
            for shard in self._shards(parameter, dtype, rows, own, done).values()
        ]
        if self._stack:
            shape = (len(self._indices), *shape)
            sharding = NamedSharding(self._mesh, PartitionSpec(None, *spec))
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def _shards(
        self,
        parameter: Parameter,
        dtype: np.dtype,
        rows: range,
        cuts: Mapping[Any, Cut],
        done: Callable[[int], Any],
    ) -> dict[Any, jax.Array]:
        """For the devices that hold these rows, each with its cut of the other axes."""
        layers = range(len(self._indices))
        step = max(self._homes.shape[1] // self._ranks // _PARTS_OF_A_SHARE, 1)
        parts = [
            (layers[i : i + 1], rows[j : j + step])
            for i, j in itertools.product(layers, range(0, len(rows), step))
        ]
        device, cut = next(iter(cuts.items()))
        inner, on_host = np.broadcast_to(0, parameter.shape)[cut].shape, _shares_host_memory(device)
        if inner == parameter.shape and on_host:
            parts = [(layers, rows)]  # The host's array becomes the device's.
        # An accelerator transposes far faster, so it is sent the inputs' axis last, as stored.
        turned = not on_host and parameter.pieces[0].axes[-1] == 0
        axis = -len(inner) if turned else -1
        sent = np.moveaxis(np.broadcast_to(0, parameter.shape), axis, -1).shape
        kept = [self._stack, parameter.routed, *[True] * len(inner)]
        shape = tuple(itertools.compress((len(layers), len(rows), *inner), kept))
        shards: dict[Any, jax.Array] = {}
        # One part is read while the one before is sent. Fresh pages would cost more than either.
        buffers = [_host.zeros((*map(len, parts[0]), *sent), dtype) for _ in parts[:2]]
        for number, (some_layers, some_rows) in enumerate(parts):
            host = buffers[number % 2][:, : len(some_rows)]
            if parameter.routed and number >= 2:
                experts = self._homes[some_layers.start, some_rows]
                host[0, experts >= self._layout.architecture.num_experts] = 0
            host = np.moveaxis(host, -1, axis)
            _host.run(self._jobs(parameter, host, some_layers, some_rows), done)
            host = host.reshape(*itertools.compress(host.shape, kept))
            start = some_layers.start, some_rows.start - rows.start, *[0] * len(inner)
            jax.block_until_ready([*shards.values()])
            for device, cut in cuts.items():
                part = jax.device_put(np.moveaxis(host[..., *cut], axis, -1), device)
                if len(parts) > 1 or turned:
                    if device not in shards:
                        shards[device] = jnp.zeros(shape, dtype, device=device)
                    part = _insert(shards[device], part, [*itertools.compress(start, kept)], axis)
                shards[device] = part
        jax.block_until_ready([*shards.values()])
        return shards

    def _jobs(
        self, parameter: Parameter, out: np.ndarray, layers: range, rows: range
    ) -> Iterator[_host.Job]:
        for i, layer in enumerate(layers):
            for j, expert in self._experts(parameter, layer, rows):
                tensors = self._tensors(parameter, layer, expert)
                for piece, tensor in zip(parameter.pieces, tensors, strict=True):
                    matrix = expert if self._layout.stacked(parameter, piece) else 0
                    yield from _host.jobs(
                        _as_matrices(tensor, piece.shape), piece.view(out[i, j]), matrix
                    )

    def _experts(
        self, parameter: Parameter, layer: int, rows: Sequence[int]
    ) -> Iterator[tuple[int, int]]:
        """The experts among some rows, each after its position."""
        experts = self._homes[layer, rows].tolist() if parameter.routed else [0]
        return ((i, e) for i, e in enumerate(experts) if e < self._layout.architecture.num_experts)

    def _tensors(self, parameter: Parameter, layer: int, expert: int) -> list[Tensor]:
        layout, index = self._layout, self._indices[layer]
        return [
            self._checkpoint._open(layout.name(p, index, expert), layout.shape(parameter, p))
            for p in parameter.pieces
        ]


def _as_matrices(tensor: Tensor, piece: tuple[int, ...]) -> Tensor:
    """Makes each expert's vector in a stack of them a matrix of one row."""
    if len(piece) == 1 and not isinstance(tensor, Dequantized):
        return dataclasses.replace(tensor, shape=(*tensor.shape[:-1], 1, *piece))
    return tensor


def _shares_host_memory(device: Any) -> bool:
    return (device or jnp.zeros(()).devices().pop()).platform == "cpu"


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _insert(whole: jax.Array, part: jax.Array, at: list[int], axis: int) -> jax.Array:
    return jax.lax.dynamic_update_slice(whole, jnp.moveaxis(part, -1, axis), at)
