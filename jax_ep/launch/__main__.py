"""The launcher's command line."""

import argparse
import contextlib
import importlib.util
import math
import os
import signal
import sys

from jax_ep.launch import _devices, _hosts, _job, _mps
from jax_ep.launch._error import LaunchError, say


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ep.launch",
        usage="%(prog)s -n N [options] (script.py | -m module) [args ...]",
        description="Runs a script as N local JAX processes, with one device each.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", type=int, required=True, help="the number of processes on this host")
    add(
        "--devices",
        choices=["auto", "gpu", "cpu", "shared-gpu"],
        default="auto",
        help="a GPU each, a CPU device each, or one GPU for all (default: gpu if there is a GPU)",
    )
    add("--mps", action="store_true", help="with shared-gpu: run under a private MPS daemon")
    add(
        "--grace",
        type=float,
        default=5.0,
        metavar="SECONDS",
        help="time that processes get to end by themselves after a failure or Ctrl-C (default: 5)",
    )
    hosts = parser.add_argument_group("several hosts", "Run one launcher on each.").add_argument
    hosts(
        "--coordinator",
        metavar="HOST:PORT",
        help="the host of process 0, the same everywhere; PORT and PORT+1 are used",
    )
    hosts("--total", type=int, metavar="P", help="the number of processes on all hosts together")
    hosts("--first", type=int, metavar="I", help="the id of this host's first process")
    hosts(
        "--join-timeout",
        type=float,
        default=300.0,
        metavar="SECONDS",
        help="how long to wait for the other hosts' launchers (default: 300)",
    )
    add("-m", action="store_true", help="run a module instead of a script")
    add("command", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    return parser


def _command(args: argparse.Namespace) -> list[str]:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise LaunchError("give a script, or -m and a module.")
    if args.m:
        # Only the top level: looking further would run the package's code in the launcher.
        package = command[0].partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise LaunchError(f"no module named {command[0]!r}.")
        return ["-m", *command]
    if not os.path.isfile(command[0]):
        raise LaunchError(f"no script named {command[0]!r}.")
    return command


def _launch(args: argparse.Namespace) -> int:
    if args.n < 1:
        raise LaunchError(f"-n must be at least 1, found {args.n}.")
    if not 0 <= args.grace < math.inf:
        raise LaunchError(f"--grace must be finite and not negative, found {args.grace}.")
    if args.mps and args.devices != "shared-gpu":
        raise LaunchError("--mps needs --devices shared-gpu.")
    if not 0 < args.join_timeout < math.inf:
        raise LaunchError(f"--join-timeout must be finite and positive, found {args.join_timeout}.")
    place = _hosts.place(args.coordinator, args.first, args.n, args.total)
    if place and args.devices == "shared-gpu":
        raise LaunchError("--devices shared-gpu is for one machine. Leave out --coordinator.")
    command = _command(args)
    devices = _devices.choose(args.devices, args.n, os.environ)
    if args.devices == "auto":
        say(f"using --devices {devices}")
    with _job.caught_signals() as signals, contextlib.ExitStack() as stack:
        variables = stack.enter_context(_mps.private_daemon()) if args.mps else {}
        environments = _devices.environments(
            devices, args.n, {**os.environ, **variables}, mps=args.mps, place=place
        )
        hosts = stack.enter_context(_hosts.joined(place, devices, args.join_timeout, signals))
        return _job.Job(args.grace, signals, hosts).run(command, environments, args.first or 0)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    try:
        return _launch(parser.parse_args(argv))
    except LaunchError as error:
        parser.error(str(error))
    except _hosts.JoinError as error:
        say(str(error))
        return error.status
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE


if __name__ == "__main__":
    sys.exit(main())
