"""Checks the arguments that `MoE` is constructed with."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jax_ep._runtime.group import Group


def function(name: str, function: Any, example: str = "jax.nn.silu") -> None:
    held = [function]
    if isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    for part in held:
        owner = getattr(part, "__self__", part)
        if isinstance(owner, nnx.Module | nnx.Variable):
            raise TypeError(
                f"expected {name} to be a plain function, found one with the state of a "
                f"{type(owner).__name__}, which would never be trained. Give experts with further "
                "parameters to jax_ep.moe."
            )
    if not callable(function):
        raise TypeError(
            f"expected {name} to be a function, found {type(function).__name__}. "
            f"Pass one such as {example}."
        )


def dtype(name: str, value: Any, allowed: Sequence[Any]) -> None:
    try:
        found = None if value is None else jnp.dtype(value)
    except TypeError:
        found = None
    if found is None or found not in allowed:
        raise TypeError(
            f"expected {name} to be {' or '.join(map(str, allowed))}, found "
            f"{repr(value) if found is None else found}. Pass one such as jnp.bfloat16."
        )


def axis(name: str, value: Any, group: Group, widths: dict[str, int]) -> None:
    """A mesh axis, or several, that splits each of `widths`."""
    if value is None:
        return
    ranks = 1
    for part in value if isinstance(value, tuple) and name != "tensor_axis" else (value,):
        if part in group._axes and name != "shared_fsdp_axis":
            raise ValueError(
                f"expected {name} to be none of the group's axes, found {part!r}, which splits the "
                "experts. Give it a mesh axis of its own."
            )
        if group._mesh is None:
            if name == "tensor_axis":
                continue  # The caller's own map may bind it later.
            raise ValueError(
                f"expected a group on a mesh for {name}={value!r}, found Group.local, whose ranks "
                f"share one device. Leave {name} out."
            )
        if part not in group._mesh.axis_names:
            raise ValueError(
                f"expected {name} to be an axis of the group's mesh, {group._mesh.axis_names}, "
                f"found {part!r}. Make the group on the whole mesh."
            )
        ranks *= group._mesh.shape[part]
    for what, width in widths.items():
        if width % ranks:
            raise ValueError(
                f"expected {what} to be a multiple of the {ranks} ranks along {name}={value!r}, "
                f"found {width}. Round it up, or use a smaller axis."
            )
