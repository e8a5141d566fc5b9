"""Tells the failure that ended a job from those that it caused.

A process that loses a peer raises, or is aborted by JAX, and may be gone before the peer is.
"""

import os
import signal
import time
from pathlib import Path

# Time for news of a death to come from another host's launcher.
_SETTLE_SECONDS = 0.25
_EXITING = 0x4  # Linux's PF_EXITING


def returncode_while_exiting(pid: int) -> int | None:
    """Linux knows it before it closes the process's sockets, which is long before `wait` does."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        flags, status = int(fields[6]), int(fields[49])
    except (OSError, IndexError):
        return None
    return os.waitstatus_to_exitcode(status) if flags & _EXITING else None


class Failures:
    """A process that reports an error lives until the verdict, so it causes no other's death."""

    def __init__(self) -> None:
        self.reported: set[int] = set()
        self._returncodes: dict[int, int] = {}  # in the order in which they were seen
        self._first_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._returncodes)

    def add(self, index: int, returncode: int, *, reported: bool = False) -> None:
        if not self:
            self._first_at = time.monotonic()
        if reported:
            self.reported.add(index)
        self._returncodes.setdefault(index, returncode)

    def cause(self) -> tuple[int, str] | None:
        """The job's exit status and its reason, once they are known."""
        if not self:
            return None
        index = min(self._returncodes, key=self._doubt)
        if any(self._doubt(index)) and time.monotonic() < self._first_at + _SETTLE_SECONDS:
            return None
        if (returncode := self._returncodes[index]) > 0:
            return returncode, f"process {index} exited with status {returncode}"
        name = signal.strsignal(-returncode)
        return 128 - returncode, f"process {index} was ended by signal {-returncode} ({name})"

    def _doubt(self, index: int) -> tuple[bool, bool]:
        return index in self.reported, self._returncodes[index] == -signal.SIGABRT
