"""Runs a user's elementwise function, or its derivative, inside a Hopper epilogue.

Mosaic GPU lacks some primitives that derivatives use, and its division calls a subroutine, which
would make the compiler wait for every tensor core instruction. So the function is traced, and
evaluated again with replacements.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal
from jax.extend.core import primitives as p

from jax_ep._experts.kernels import formulas


def _inverse(positive: jax.Array) -> jax.Array:
    return lax.square(lax.rsqrt(positive))


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(b < 0, -a, a) * _inverse(lax.abs(b))


def _power(x: jax.Array, y: int) -> jax.Array:
    if y < 0:
        return _divide(jnp.ones_like(x), _power(x, -y))
    return jnp.ones_like(x) if y == 0 else x if y == 1 else x * _power(x, y - 1)


_REPLACED: dict[Any, Callable[..., jax.Array]] = {
    p.add_jaxvals_p: lax.add,
    p.div_p: _divide,
    p.logistic_p: lambda x, **_: _inverse(1 + lax.exp2(x * -1.4426950408889634)),
    p.integer_pow_p: _power,
    p.select_n_p: lambda which, no, yes: jnp.where(which, yes, no),
    p.convert_element_type_p: lambda x, *, new_dtype, **_: jnp.asarray(x, new_dtype),
    p.broadcast_in_dim_p: lambda x, **_: x,  # Only scalars are broadcast.
    formulas.ONE_MINUS_SQUARE: lambda x, **_: 1 - x * x,
}


def can_run(function: Callable[..., Any], count: int, shape: tuple[int, int]) -> bool:
    """Whether `run` takes this function of `count` float32 arrays."""
    traced = formulas.traced(function, count, shape)
    return formulas.is_elementwise(traced, formulas.COMMON, (jnp.float32, bool))


def run(function: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
    """The flat results of a function of float32 arrays of one shape."""
    results = _evaluate(formulas.traced(function, len(arrays), arrays[0].shape).jaxpr, arrays)
    return [jnp.broadcast_to(result, arrays[0].shape) for result in results]


def _evaluate(jaxpr: Any, arguments: Any) -> list[Any]:
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def reciprocal(atom: Any) -> Any:
        """Of a constant or a choice of constants, as in the derivative of a clamp; else None."""
        if isinstance(atom, Literal):
            return jnp.float32(1 / float(atom.val)) if atom.val else None
        maker = makers.get(atom)
        if maker is not None and maker.primitive is p.broadcast_in_dim_p:
            return reciprocal(maker.invars[0])
        if maker is not None and maker.primitive is p.select_n_p:
            no, yes = map(reciprocal, maker.invars[1:])
            return None if no is None or yes is None else jnp.where(read(maker.invars[0]), yes, no)
        return None

    def read(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return jnp.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if (inner := formulas.called(eqn)) is not None:
            results = _evaluate(inner.jaxpr, operands)
        elif eqn.primitive is p.div_p and (factor := reciprocal(eqn.invars[1])) is not None:
            results = [operands[0] * factor]
        else:
            results = [_REPLACED.get(eqn.primitive, eqn.primitive.bind)(*operands, **eqn.params)]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
