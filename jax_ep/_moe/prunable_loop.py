"""A while loop from which JAX's dead code elimination removes the state that nothing uses.

JAX's own loop has that rule from 0.12 on. Before, a primitive with the same parameters stands in
for it, since adding the rule to JAX's would change other people's programs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, primitives
from jax.interpreters import ad, batching, mlir

from jax_ep._common import compat

_while_p = primitives.while_p
_loop_p = Primitive("jax_ep_while")
_loop_p.multiple_results = True


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    if compat.has_dce(_while_p):
        return jax.lax.while_loop(cond, body, state)
    return _with_stand_in(lambda state: jax.lax.while_loop(cond, body, state), state)


def _with_stand_in(function: Callable[[Any], Any], operands: Any) -> Any:
    traced, results = jax.make_jaxpr(function, return_shape=True)(operands)

    def replaced(eqn: Any) -> Any:
        prunable = eqn.primitive is _while_p and compat.is_pure(eqn)
        return eqn.replace(primitive=_loop_p) if prunable else eqn

    jaxpr = traced.jaxpr.replace(eqns=list(map(replaced, traced.jaxpr.eqns)))
    leaves = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    out_dims: list[Any] = []

    def batched(operands: Sequence[Any]) -> Any:
        results, out_dims[:] = batching.fancy_primitive_batchers[_while_p](
            axis, operands, dims, **params
        )
        return results

    return _with_stand_in(batched, operands), out_dims


def _prune(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(eqn.invars), None
    cond, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    cond_consts, body_consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]

    def pruned(closed: Any, outputs: list[bool], kept: list[bool]) -> tuple[Any, list[bool]]:
        jaxpr, inputs = compat.dce_jaxpr(closed.jaxpr, outputs, kept)
        return ClosedJaxpr(jaxpr, closed.consts), inputs

    # The state that is used, and whatever the condition or a step of that state reads.
    live, state = None, pruned(cond, [True], [False] * cond_consts + used)[1][cond_consts:]
    while state != live:
        live = state
        new_body, inputs = pruned(body, live, [False] * body_consts + live)
        state = inputs[body_consts:]
    new_cond, _ = pruned(cond, [True], [True] * cond_consts + live)
    inputs = [True] * cond_consts + inputs
    return inputs, eqn.replace(
        invars=[var for var, keep in zip(eqn.invars, inputs, strict=True) if keep],
        outvars=[var for var, keep in zip(eqn.outvars, live, strict=True) if keep],
        params=eqn.params
        | {
            "cond_jaxpr": new_cond,
            "body_jaxpr": new_body,
            "body_nconsts": sum(inputs) - cond_consts - sum(live),
        },
    )


_loop_p.def_impl(_while_p.bind)
_loop_p.def_effectful_abstract_eval(_while_p.abstract_eval)
mlir.register_lowering(_loop_p, mlir.lower_fun(_while_p.bind), cacheable=False)
batching.fancy_primitive_batchers[_loop_p] = _batch
ad.primitive_jvps[_loop_p] = ad.primitive_jvps[_while_p]
compat.register_dce(_loop_p, _prune)
