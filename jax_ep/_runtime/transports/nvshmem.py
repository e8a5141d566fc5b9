"""The transport between nodes. Heaps are NVSHMEM's memory, which also maps them inside a node."""

import atexit
import dataclasses
import time
from typing import Any

import jax

from jax_ep._runtime import heaps as heaps_module
from jax_ep._runtime import native
from jax_ep._runtime.heaps import Heaps
from jax_ep._runtime.native import KernelsUnavailable
from jax_ep._runtime.participants import Participants, ordinal
from jax_ep._runtime.rendezvous import Rendezvous

# NVSHMEM's own start takes seconds, however short a group's timeout is.
_LEAST_PATIENCE = 120.0
_EXIT_SECONDS = 30.0


@dataclasses.dataclass
class _Slab:
    address: int
    size: int
    free: bool = False


@dataclasses.dataclass
class _World:
    """NVSHMEM starts once in a process, with one GPU and one set of processes, its PEs."""

    kernels: Any
    rendezvous: Rendezvous
    ordinal: int
    # In the order of allocation, which is the same on all PEs. Freeing one would wait for all of
    # them without a timeout, so a closed group's goes to the next group of its size instead.
    slabs: list[_Slab] = dataclasses.field(default_factory=list)
    healthy: bool = False


_world: _World | None = None


def connect(participants: Participants, heaps: Heaps, configs: dict[Any, Any]) -> None:
    kernels, processes = heaps.kernels, participants.rendezvous.processes
    pe = processes.index(jax.process_index())
    device = participants.own[0]
    ranks = participants.peers(device)
    size = configs[ranks].heap_bytes
    patience = max(participants.timeout, _LEAST_PATIENCE)

    def offer() -> dict[str, Any]:
        if len(participants.own) > 1:
            raise KernelsUnavailable("between nodes, NVSHMEM needs one process for each GPU")
        check_machines(participants.processes_per_machine(), native.nvshmem_version())
        if _world is None:
            return {"id": kernels.unique_id(ordinal(device)).hex() if pe == 0 else "", "free": []}
        if (_world.rendezvous.processes, _world.ordinal) != (processes, ordinal(device)):
            raise KernelsUnavailable(
                "NVSHMEM has started with other processes or another GPU; use the same ones for "
                "every group that spans nodes"
            )
        if not _world.healthy:
            raise KernelsUnavailable("NVSHMEM has failed in this process before")
        return {"free": [i for i, s in enumerate(_world.slabs) if s.free and s.size == size]}

    def start() -> None:
        global _world
        if _world is None:
            _world = _World(kernels, participants.rendezvous, ordinal(device))
            unique_id = bytes.fromhex(offers[0]["id"])
            _wait(kernels.initialize(ordinal(device), unique_id, pe, len(processes)), patience)
            kernels.prepare(ordinal(device))
            _world.healthy = True

    def allocate() -> int:
        assert _world is not None
        index = min(set.intersection(*(set(o["free"]) for o in offers)), default=len(_world.slabs))
        if index == len(_world.slabs):
            _world.healthy = False
            _world.slabs.append(
                _Slab(_wait(kernels.allocate(ordinal(device), size), patience), size)
            )
            _world.healthy = True
        slab = _world.slabs[index]
        slab.free = False
        # After a fault, a late write may still land in it.
        heaps.on_release = lambda: setattr(slab, "free", not heaps.fault())
        heaps.endpoints.append(
            kernels.Endpoint(configs[ranks], ordinal(device), ranks.index(device), 1, slab.address)
        )
        return slab.address

    def map_peers() -> None:
        (endpoint,), node_of = heaps.endpoints, participants.nodes(ranks)
        for rank, peer in enumerate(ranks):
            address = processes.index(peer.process_index)
            if node_of[rank] == node_of[ranks.index(device)]:
                address = kernels.peer_address(addresses[pe], address)
                if not address:
                    raise KernelsUnavailable(f"NVSHMEM has not mapped device {peer.id}'s memory")
            endpoint.add_address(rank, address)
        endpoint.connect()

    offers = participants.together("nvshmem", offer)
    participants.together("started", start)
    addresses = participants.together("heaps", allocate, RuntimeError)
    participants.together("connected", map_peers)


def check_machines(processes: list[int], version: tuple[int, ...]) -> None:
    if len(set(processes)) > 1 and version < (3, 9, 1):
        raise KernelsUnavailable(
            f"the machines have {' + '.join(map(str, processes))} processes, and NVSHMEM "
            f"{'.'.join(map(str, version))} needs the same number on each; install 3.9.1 or later"
        )


def _wait(task: Any, seconds: float) -> int:
    deadline = time.monotonic() + seconds
    while (result := task.wait(0.1)) is None:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"NVSHMEM did not answer in {seconds:g} s; check that the processes can reach "
                "each other, and NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
            )
    return int(result)


@atexit.register
def _finalize() -> None:
    """Ends NVSHMEM in good order if every process is there to take part."""
    if _world is None:
        return
    ready = heaps_module.finish() and _world.healthy
    # The second round tells a latecomer that the others have stopped waiting for it.
    for topic in ("exit", "finalize"):
        _world.rendezvous.announce(topic, ready)
        ready = ready and _world.rendezvous.all_announced(topic, _EXIT_SECONDS)
    if ready:
        _world.kernels.finalize(_world.ordinal).wait(_EXIT_SECONDS)
