"""What each launched process runs: it joins the job, then runs the user's script or module.

Usage: `python -m jax_ep.launch._child FD (script | -m module) args...`, where FD is a socket whose
other end the launcher holds.
"""

import contextlib
import functools
import inspect
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
import types
from typing import Any, NoReturn

import jax

from jax_ep.launch._join import initialize

_PID = os.getpid()


def _end_with_launcher(launcher: socket.socket) -> None:
    # The launcher never writes, so this returns only when it has died without ending the job.
    with contextlib.suppress(OSError):
        launcher.recv(1)
    os.killpg(0, signal.SIGKILL)


def _accept_later_initialize() -> None:
    """Lets the script call `jax.distributed.initialize`, which refuses a second call."""
    original = jax.distributed.initialize
    device_ids = os.environ.get("JAX_LOCAL_DEVICE_IDS")
    job = {
        "num_processes": int(os.environ["JAX_NUM_PROCESSES"]),
        "process_id": int(os.environ["JAX_PROCESS_ID"]),
        "local_device_ids": [int(device_ids or 0)],
    }

    @functools.wraps(original)
    def already_joined(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if (ids := given.get("local_device_ids")) is not None:
            given["local_device_ids"] = [ids] if isinstance(ids, int) else list(ids)
        for name, expected in job.items():
            if given.get(name) not in (None, expected):
                raise ValueError(
                    f"jax_ep.launch started this process with {name}={expected}, but "
                    f"jax.distributed.initialize was given {given[name]}. Leave the argument out."
                )
        if not jax.distributed.is_initialized():
            raise RuntimeError("A launched process cannot join again after it has shut down.")

    jax.distributed.initialize = already_joined


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        return
    sys.argv = command
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
    # Not runpy.run_path, which cannot give both what Python does: argv[0] as it was typed, and an
    # absolute __file__.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = path = os.path.abspath(command[0])
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(script))


def _print_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
        frames = frames.tb_next
    if sys.excepthook is sys.__excepthook__:
        traceback.print_exception(type(error), error, frames)
    else:
        sys.excepthook(type(error), error, frames)


def _fail(launcher: socket.socket, status: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        if os.getpid() == _PID:  # and not a worker that the script has forked
            # Peers fail as soon as this process's sockets close. So that the launcher can tell the
            # cause from a casualty, the process reports, and stays until the launcher ends it.
            launcher.send(bytes([status]))
            while True:
                signal.pause()
    finally:
        # A normal exit would wait for the other processes in jax.distributed's shutdown barrier.
        os._exit(status)


def main() -> None:
    launcher = socket.socket(fileno=int(sys.argv[1]))
    launcher.set_inheritable(False)
    threading.Thread(target=_end_with_launcher, args=(launcher,), daemon=True).start()
    try:
        initialize()
        _accept_later_initialize()
        _run(sys.argv[2:])
    except SystemExit as request:
        if request.code in (None, 0):
            return
        if isinstance(request.code, int):
            _fail(launcher, request.code % 256 or 1)
        print(request.code, file=sys.stderr)
        _fail(launcher, 1)
    except BaseException as error:
        try:
            _print_traceback(error)
        finally:
            _fail(launcher, 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


if __name__ == "__main__":
    main()
