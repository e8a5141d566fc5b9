"""Joins the job that the environment describes."""

import os

import jax

ADDRESS = "JAX_COORDINATOR_ADDRESS"
NUM_PROCESSES = "JAX_NUM_PROCESSES"
PROCESS_ID = "JAX_PROCESS_ID"
# Which process took which place in which job. Its descendants inherit this with the other three.
_TAKEN = "JAX_EP_JOINED"


def initialize() -> None:
    """Joins a multi-process job through `jax.distributed`, if this process is part of one.

    The job is described by `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES` and `JAX_PROCESS_ID`,
    which `python -m jax_ep.launch` sets. Unless all three are set, or if the process has already
    joined, this does nothing. Nor does it in a process that a rank has started, such as a data
    loader's worker. Call it before anything that uses a device.
    """
    job = [os.environ.get(name) for name in (ADDRESS, NUM_PROCESSES, PROCESS_ID)]
    if not all(job):
        return
    taken_by, *taken = os.environ.get(_TAKEN, "").split(" ")
    if taken == job and taken_by != str(os.getpid()):
        return
    os.environ[_TAKEN] = " ".join(map(str, [os.getpid(), *job]))
    if jax.distributed.is_initialized():
        return
    jax.distributed.initialize(
        coordinator_address=os.environ[ADDRESS],
        num_processes=_integer(NUM_PROCESSES),
        process_id=_integer(PROCESS_ID),
        # Nothing is left to detect, and detection may query a cloud's metadata server.
        cluster_detection_method="deactivate",
    )


def _integer(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} must be an integer, found {os.environ[name]!r}.") from None
