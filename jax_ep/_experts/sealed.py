"""Which of a user's activations can be a primitive's parameter.

JAX's transformations cannot see into such a parameter. And it is called late, when the program is
differentiated or lowered, and by kernels on a tile at a time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal, primitives

from jax_ep._experts.kernels import activation, formulas

Activate = Callable[..., jax.Array]


def seal(function: Activate, parts: int, shape: tuple[int, int]) -> Activate | None:
    """The function as a parameter, or None if it has to be traced where it is called."""
    if isinstance(function, _Sealed):
        return function
    traced = formulas.traced(function, parts, shape)
    if traced.consts or traced.effects or _has_custom_vjp(traced):
        return None
    if activation.takes(traced) and _reads_shape(function, traced):
        return None
    return _Sealed(function, shape, jax.config.values["jax_enable_x64"], _outline(traced))


@dataclasses.dataclass(frozen=True)
class _Sealed:
    """Refuses to run once the function computes something else than it did."""

    function: Activate
    shape: tuple[int, int]
    x64: bool
    outline: tuple[Any, ...]

    def __call__(self, *parts: jax.Array) -> jax.Array:
        with jax.enable_x64(self.x64):
            outline = _outline(formulas.traced(self.function, len(parts), self.shape))
        if outline != self.outline:
            raise ValueError(
                "expected the experts' activation to stay as it was when the layer was called, "
                "found that it reads a value that has changed since, such as a loop's variable. "
                "Bind that value with functools.partial."
            )
        return self.function(*parts)


def _reads_shape(function: Activate, traced: Any) -> bool:
    """Whether a tile would get another formula, as from `x / x.shape[-1]`."""
    try:
        of_tile = formulas.traced(function, len(traced.in_avals), (2, 2))
    except Exception:  # It insists on its width.
        return True
    return _outline(of_tile) != _outline(traced)


def _outline(closed: Any) -> tuple[Any, ...]:
    """A jaxpr's primitives and their scalar constants."""
    return tuple(
        (
            eqn.primitive if (inner := formulas.called(eqn)) is None else _outline(inner),
            eqn.params.get("y"),  # of an integer power
            *(repr(atom.val) for atom in eqn.invars if isinstance(atom, Literal)),
        )
        for eqn in closed.jaxpr.eqns
    )


def _has_custom_vjp(jaxpr: Any) -> bool:
    return any(
        eqn.primitive is primitives.custom_vjp_call_p
        or any(_has_custom_vjp(p) for p in jax.tree.leaves(eqn.params) if hasattr(p, "eqns"))
        for eqn in jaxpr.eqns
    )
