"""Figures, for the tools that have a --plot flag."""

from typing import Any

from jax_ep.bench._routing import InputError


def figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot needs matplotlib. Run: pip install matplotlib") from None
    return Figure(figsize=(width, height), layout="constrained")


def save(drawn: Any, path: str) -> None:
    try:
        drawn.savefig(path)
    except (OSError, ValueError) as error:
        raise InputError(f"--plot: cannot write {path!r}: {error}") from None
