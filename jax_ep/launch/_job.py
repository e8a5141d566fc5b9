"""Starts the processes, watches them, and makes sure that they all end."""

import contextlib
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from jax_ep.launch._blame import Failures, returncode_while_exiting
from jax_ep.launch._error import say
from jax_ep.launch._hosts import Hosts
from jax_ep.launch._output import Screen, Source

_POLL_SECONDS = 0.02
_TERMINATE_SECONDS = 3  # from SIGTERM to SIGKILL
_KILL_SECONDS = 30  # a process that is releasing a GPU can outlive SIGKILL for a while
_DRAIN_SECONDS = 1
# How schedulers warn a job, so that it can save. They ask for no end.
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGALRM, signal.SIGXCPU)


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Collects the signals to pass on, so that none interrupts a clean-up."""
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, *_NOTICES]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Job:
    """The processes of one launch. Each leads a process group, which ends when it does."""

    def __init__(self, grace: float, signals: list[int], hosts: Hosts) -> None:
        self._hosts = hosts
        self._grace = grace
        self._signals = signals
        self._interrupted = False
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._failures = Failures()
        self._status: int | None = None
        self._terminate_at = self._kill_at = self._leave_at = math.inf
        self._open = contextlib.ExitStack()
        self._selector = self._open.enter_context(selectors.DefaultSelector())
        self._sources: list[Source] = []
        self._stdout = Screen(sys.stdout.buffer)
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else Screen(sys.stderr.buffer)

    def run(self, command: list[str], environments: list[dict[str, str]], first: int) -> int:
        """Runs `command` once in each environment. Returns the launcher's exit status."""
        with self._open:
            try:
                for index, environ in enumerate(environments, first):
                    self._start(index, command, environ)
                while self._unfinished() and time.monotonic() < self._kill_at:
                    self._read(_POLL_SECONDS)
                    self._pass_on_signals()
                    self._reap()
                    if self._working() and time.monotonic() >= self._terminate_at:
                        self._terminate()
                if self._working():
                    self._say(f"killing {self._names()}")
            finally:
                self._kill()
            self._drain()
        return self._status or 0

    def _start(self, index: int, command: list[str], environ: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        self._selector.register(self._open.enter_context(ours), selectors.EVENT_READ, index)
        with theirs:
            self._running[index] = process = subprocess.Popen(
                [sys.executable, "-m", "jax_ep.launch._child", str(theirs.fileno()), *command],
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                # Away from the terminal, so that Ctrl-C arrives once, through the launcher.
                start_new_session=True,
            )
        for pipe, screen in ((process.stdout, self._stdout), (process.stderr, self._stderr)):
            assert pipe is not None
            source = Source(screen, index)
            self._sources.append(source)
            self._selector.register(self._open.enter_context(pipe), selectors.EVENT_READ, source)

    def _read(self, timeout: float) -> bool:
        """Passes on output and takes note of reported failures. Says whether anything was ready."""
        ready = [key for key, _ in self._selector.select(timeout)]
        # Other hosts first: a failure there is the likely cause of one here.
        if (failure := self._hosts.poll()) and self._status is None:
            self._say(failure[1])
            self._begin_ending(failure[0])
        # Output first, so that a traceback comes before the line that announces the failure.
        for key in sorted(ready, key=lambda key: not isinstance(key.data, Source)):
            data = os.read(key.fd, 1 << 16)
            if not data:
                self._selector.unregister(key.fileobj)
            elif isinstance(key.data, Source):
                key.data.feed(data)
            else:
                self._failures.add(key.data, data[0], reported=True)
        for source in self._sources:
            source.flush_if_stale()
        return bool(ready)

    def _pass_on_signals(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number in _NOTICES:
                # Not to the process group, whose data workers have no handler and would die.
                for index in self._working():
                    self._running[index].send_signal(number)
                self._say(f"passed on {signal.Signals(number).name}")
                continue
            if self._interrupted:
                self._kill_at = 0
                return
            self._interrupted = True
            self._send(number)
            self._say(f"passed on {signal.Signals(number).name}")
            self._hosts.fail(128 + number, f"the launcher got {signal.Signals(number).name}")
            self._begin_ending(128 + number)

    def _reap(self) -> None:
        for index, process in list(self._running.items()):
            if (returncode := process.poll()) is None:
                returncode = returncode_while_exiting(process.pid)
            else:
                _signal_group(process, signal.SIGKILL)
                del self._running[index]
            if returncode:
                self._failures.add(index, returncode)
        if self._status is None and (cause := self._failures.cause()):
            self._read(0)  # its last words come first
            self._hosts.fail(*cause)
            self._say(cause[1])
            self._begin_ending(cause[0])
        if self._status is not None:
            # JAX aborts every process that loses the coordinator, so process 0 stays to the end.
            for index in self._failures.reported & self._running.keys() - {0}:
                _signal_group(self._running[index], signal.SIGKILL)

    def _begin_ending(self, status: int) -> None:
        if self._status is None:
            self._status = status
            self._terminate_at = time.monotonic() + self._grace
            self._leave_at = self._terminate_at + _TERMINATE_SECONDS

    def _terminate(self) -> None:
        for index in self._working():
            _signal_group(self._running[index], signal.SIGTERM)
        self._say(f"ending {self._names()} after a grace period of {self._grace:g} s")
        self._terminate_at = math.inf
        self._kill_at = min(self._kill_at, time.monotonic() + _TERMINATE_SECONDS)

    def _kill(self) -> None:
        self._send(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_SECONDS
        for index, process in self._running.items():
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                say(f"process {index} (pid {process.pid}) is still there after SIGKILL")

    def _drain(self) -> None:
        # A descendant that left its process group may hold a pipe open for ever.
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._read(0) and time.monotonic() < deadline:
            pass
        for source in self._sources:
            source.flush()
        self._stdout.end_line()
        self._stderr.end_line()

    def _send(self, number: int) -> None:
        for process in self._running.values():
            _signal_group(process, number)

    def _working(self) -> list[int]:
        return [index for index in self._running if index not in self._failures.reported]

    def _unfinished(self) -> bool:
        undecided = bool(self._failures) and self._status is None
        return bool(self._working()) or undecided or self._needed()

    def _needed(self) -> bool:
        """Whether a failed process 0 is still the coordinator of processes on other hosts."""
        return 0 in self._running and bool(self._hosts.links) and time.monotonic() < self._leave_at

    def _names(self) -> str:
        working = self._working()
        return f"{'process' if len(working) == 1 else 'processes'} {', '.join(map(str, working))}"

    def _say(self, message: str) -> None:
        self._stderr.end_line()
        say(message)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
