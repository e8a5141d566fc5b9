"""Where an example's ranks run: one on each device, or all on the only one."""

import dataclasses

import jax
import numpy as np
from absl import app
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_ep

AXIS = "ep"
DEFAULT_RANKS = 8


@dataclasses.dataclass(frozen=True)
class Ranks:
    """A group, and the devices that its ranks run on."""

    group: jax_ep.Group
    mesh: Mesh

    @property
    def split(self) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P(AXIS))

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P())

    def __str__(self) -> str:
        kind, size = self.mesh.devices.flat[0].device_kind, self.group.size
        place = f"one {kind} device" if self.mesh.size == 1 else f"{size} {kind} devices"
        return f"{size} ranks on {place}, {self.group.backend} backend"


def make_ranks(wanted: int | None, *, local: bool = False, backend: str = "auto") -> Ranks:
    """One rank per device when there are several devices, and otherwise all on the only one."""
    if not local and not jax.distributed.is_initialized():
        # Read when the backend starts, so it must come before any use of a device.
        jax.config.update("jax_num_cpu_devices", wanted or DEFAULT_RANKS)
    devices = jax.devices()[:1] if local else jax.devices()
    count = wanted or (len(devices) if len(devices) > 1 else DEFAULT_RANKS)
    if jax.process_count() > 1 and (local or count != len(devices)):
        flag = "--local" if local else "--ranks"
        raise app.UsageError(f"Each process's device is one rank: leave out {flag}.")
    if 1 < len(devices) < count:
        raise app.UsageError(
            f"--ranks is {count} but there are {len(devices)} devices. Ask for fewer, or put all "
            "ranks on one device (--local in training, or CUDA_VISIBLE_DEVICES=0)."
        )
    mesh = Mesh(np.array(devices[:count]), (AXIS,), axis_types=(AxisType.Auto,))
    try:
        if mesh.size == 1:
            return Ranks(jax_ep.Group.local(count, AXIS, backend=backend), mesh)
        return Ranks(jax_ep.Group(mesh, AXIS, backend=backend), mesh)
    except RuntimeError as error:
        raise app.UsageError(f"--backend {backend}: {error}") from error
