"""Identities that explain the derivatives which further rounds lack, before JAX fails on them.

None of them leaves an operation in a compiled program.
"""

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(found: str) -> NoReturn:
    raise TypeError(
        f"expected a first derivative in reverse mode of a dropless layer, found {found}. At this "
        "size it may run several rounds. Pass options=MoEOptions(dropless=False), which by default "
        "has rows for the worst case and so drops nothing."
    )


def _forward_mode(*_: Any) -> NoReturn:
    _refuse("forward mode")


def _identity(name: str) -> Primitive:
    primitive = Primitive(f"jax_ep_{name}")
    primitive.def_impl(lambda array: array)
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, lambda _, array: [array])
    batching.defvectorized(primitive)
    return primitive


# Reverse mode only transposes a tangent, so whatever else is done to one is forward mode.
_tangent_p = Primitive("jax_ep_tangent")
_tangent_p.def_abstract_eval(lambda aval: aval)
_tangent_p.def_impl(_forward_mode)
mlir.register_lowering(_tangent_p, _forward_mode)
batching.fancy_primitive_batchers[_tangent_p] = _forward_mode
ad.primitive_jvps[_tangent_p] = _forward_mode
ad.primitive_transposes[_tangent_p] = lambda cotangent, _: [cotangent]

_input_p = _identity("rounds_input")
# The array itself, so that JAX still sees that a residual is an argument.
ad.primitive_jvps[_input_p] = lambda arrays, tangents: (arrays[0], _tangent_p.bind(*tangents))

_sum_p = _identity("rounds_sum")
ad.deflinear2(_sum_p, lambda *_: _refuse("a second derivative in reverse mode"))


def inputs(tree: Any) -> Any:
    """Marks the arguments of a custom_vjp, which has no forward mode."""
    return jax.tree.map(_input_p.bind, tree)


def sums(tree: Any) -> Any:
    """Marks the results of a while loop, which has no transpose."""
    return jax.tree.map(_sum_p.bind, tree)
