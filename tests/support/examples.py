"""Imports an example's modules, or runs it as a user does."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def module(name):
    """The examples import each other as scripts in one folder do."""
    if str(ROOT / "examples") not in sys.path:
        sys.path.append(str(ROOT / "examples"))
    return importlib.import_module(name)


def start(script, *flags, cwd=None, processes=None):
    launcher = ["-m", "jax_ep.launch", "-n", str(processes)] if processes else []
    # An example has to set up its own CPU devices.
    env = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    xla_flags = [flag for flag in env.get("XLA_FLAGS", "").split() if "device_count" not in flag]
    env |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": " ".join(xla_flags), "PYTHONUTF8": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    command = [sys.executable, *launcher, str(ROOT / "examples" / script), *flags]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=cwd, env=env, stdout=pipe, stderr=pipe, encoding="utf-8")


def _finish(process, status, timeout):
    with process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.terminate()
    assert process.returncode == status, out + err
    return out, err


def run(script, *flags, **options):
    """Returns stdout and stderr of a run that must succeed."""
    out, err = _finish(start(script, *flags, **options), 0, timeout=500)
    assert "Warning" not in out + err
    return out, err


def refused(script, *flags, **options):
    """Returns stderr of a run that must fail."""
    return _finish(start(script, *flags, **options), 1, timeout=300)[1]
