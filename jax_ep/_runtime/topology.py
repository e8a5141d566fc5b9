"""Which device holds which rank, and the axis names that a call must be under."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_ep._common import checks


@dataclasses.dataclass(frozen=True)
class Topology:
    axes: tuple[str, ...]
    sizes: tuple[int, ...]
    local: bool
    # The device of each rank, for each slice of the mesh's other axes. Empty for an abstract mesh.
    slices: tuple[tuple[Any, ...], ...]

    @classmethod
    def of_mesh(cls, mesh: Any, axis: Any) -> Topology:
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(
                f"expected a jax.sharding.Mesh, found {type(mesh).__name__}. Make one with "
                "jax.make_mesh, or use Group.local for ranks on one device."
            )
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        if not axes or any(a not in mesh.axis_names for a in axes) or len(set(axes)) < len(axes):
            raise ValueError(
                f"expected one or more distinct axes of the mesh, {mesh.axis_names}, found "
                f"{axis!r}. Pass the axis that the experts are split over."
            )
        sizes = tuple(mesh.shape[a] for a in axes)
        if isinstance(mesh, AbstractMesh):
            return cls(axes, sizes, False, ())
        positions = [mesh.axis_names.index(a) for a in axes]
        devices = np.moveaxis(mesh.devices, positions, range(-len(axes), 0))
        return cls(axes, sizes, False, tuple(map(tuple, devices.reshape(-1, math.prod(sizes)))))

    @classmethod
    def of_one_device(cls, num_ranks: Any, axis: Any) -> Topology:
        size = checks.integer("num_ranks", num_ranks, 1)
        if not isinstance(axis, str):
            raise TypeError(
                f"expected axis to be a string, found {axis!r}. Pass the axis_name of the vmap."
            )
        default = jax.default_device.value
        device = (
            default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
        )
        return cls((axis,), (size,), True, ((device,) * size,))

    @property
    def devices(self) -> list[Any]:
        return list(dict.fromkeys(device for ranks in self.slices for device in ranks))

    @property
    def shares_processes(self) -> bool:
        """Whether a process may have several devices of a slice. An abstract mesh does not say."""
        if not self.slices:
            return math.prod(self.sizes) > 1
        return any(len({d.process_index for d in ranks}) < len(set(ranks)) for ranks in self.slices)

    def check_bound(self, op: str) -> None:
        """Raises unless the trace is inside the right kind of map over these axes."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        for axis, size in zip(self.axes, self.sizes, strict=True):
            wanted = (
                f"jax.vmap(..., axis_name={axis!r})"
                if self.local
                else f"jax.shard_map over the group's mesh, with {axis!r} a manual axis"
            )
            try:
                found = jax.lax.axis_size(axis)
            except NameError:
                raise ValueError(
                    f"{op} expected the group's axis {axis!r} to be bound, found no shard_map or "
                    f"vmap with that axis name. Call it inside {wanted}."
                ) from None
            if (axis in manual) == self.local:
                kind, other = (
                    ("shard_map", "Group(mesh, axis)") if self.local else ("vmap", "Group.local")
                )
                raise ValueError(
                    f"{op} expected to be inside {wanted}, found {axis!r} bound by {kind}. "
                    f"Use {other} there."
                )
            if found != size:
                raise ValueError(
                    f"{op} expected {size} ranks along {axis!r}, as in the group, found {found}. "
                    "Make the group for the axis that you map over."
                )
