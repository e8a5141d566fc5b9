"""Names for remat policies, on values that `jax.linear_transpose` may meet.

JAX has no transpose for `checkpoint_name`. So an identity follows the name, and takes it out again
when the value turns out to be linear. A policy never saves such a value.
"""

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ep._common import compat

_named_p = Primitive("jax_ep_named")
_named_p.def_impl(lambda array: array)
_named_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_named_p, lambda _, array: [array])
batching.defvectorized(_named_p)
ad.primitive_jvps[_named_p] = lambda arrays, tangents: (_named_p.bind(*arrays), tangents[0])
ad.primitive_transposes[_named_p] = lambda cotangent, _: [cotangent]
compat.register_partial_eval(
    _named_p, lambda known, array: None if known[0] else compat.without_name(array)
)


def named(array: jax.Array, name: str) -> jax.Array:
    return _named_p.bind(checkpoint_name(array, name))
