"""A doctor that runs by itself starts a job for each transport between processes."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from jax_ep._runtime import native, nodes
from jax_ep.doctor._report import Finding
from jax_ep.doctor._transports import not_tried, topic

TRANSPORTS = ("ipc", "nvshmem")
# More than the job's doctor allows a check, so that it gets to say which one hangs.
TIMEOUTS_PER_JOB = 10

_REPORT_PREFIX = "[0] "


def check(transport: str, gpus: int, timeout: float) -> Iterator[Finding]:
    try:
        (native.load_nvshmem if transport == "nvshmem" else native.load)()
    except native.KernelsUnavailable as why:
        yield not_tried(transport, str(why))
        return
    processes = max(gpus, 2)
    environment = {name: value for name, value in os.environ.items() if name != nodes.OVERRIDE}
    if transport == "nvshmem":
        environment[nodes.OVERRIDE] = ",".join(str(2 * p // processes) for p in range(processes))
    flags = ["--json", "--timeout", str(timeout), "--transports", transport]
    done = subprocess.run(
        [sys.executable, "-m", "jax_ep.launch", "-n", str(processes), *_program(gpus), *flags],
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUTS_PER_JOB * timeout,
    )
    reports = [line for line in done.stdout.splitlines() if line.startswith(_REPORT_PREFIX + '{"')]
    listed = json.loads(reports[-1].removeprefix(_REPORT_PREFIX))["findings"] if reports else []
    found = {
        f["text"]: Finding(topic(transport), f["status"], f["text"], f["fix"], f["data"])
        for f in listed
        if f["topic"] == topic(transport) or f["status"] == "problem"
    }
    yield from found.values()
    if (done.returncode or not found) and all(f.status != "problem" for f in found.values()):
        last = " ".join(done.stderr.splitlines()[-3:])
        raise RuntimeError(f"its job ended with status {done.returncode}: {last}")


def tasks() -> int:
    """How many copies of this process Slurm or Open MPI has started."""
    counts = (os.environ.get(name, "") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    return max((int(count) for count in counts if count.isdecimal()), default=1)


def _program(gpus: int) -> list[str]:
    return ["--devices", "gpu" if gpus > 1 else "shared-gpu", "-m", "jax_ep.doctor"]
