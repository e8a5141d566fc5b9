"""Creates parameters on the ranks that will hold them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jax_ep._common.axes import restricted
from jax_ep._exchange.spec import experts_per_rank
from jax_ep._runtime.group import Group

Initializer = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class ParamFactory:
    """How a layer's parameters are initialised and split."""

    group: Group
    kernel_init: Initializer
    dtype: DTypeLike
    tensor_axis: str | None
    fsdp_axis: str | None

    def spec(self, name: str, stacked: bool = False) -> P:
        tensor, fsdp = self.tensor_axis, self.fsdp_axis
        own = {"w_in": (fsdp, None, tensor), "w_out": (tensor, fsdp), "b_in": (None, tensor)}
        return P(*([self.group._axis] if stacked else []), *own.get(name, ()))

    def param(
        self, name: str, shape: tuple[int, ...], key: jax.Array | None, experts: int | None = None
    ) -> nnx.Param:
        """Zeros without a key. Values do not depend on the number of ranks."""
        return nnx.Param(self.array(name, shape, key, experts))

    def array(
        self, name: str, shape: tuple[int, ...], key: jax.Array | None, experts: int | None = None
    ) -> jax.Array:
        whole = jax.jit(_create, static_argnums=range(3))
        own, context = self.group._mesh, jax.sharding.get_abstract_mesh()
        if own is None or (context.empty and not isinstance(own, Mesh)):
            return whole(self, shape, experts, key)
        mesh = own.abstract_mesh if isinstance(own, Mesh) else own
        spec, sharding = self.spec(name, experts is not None), None
        if context.shape_tuple == mesh.shape_tuple and context.axis_types != mesh.axis_types:
            mesh = context  # The caller is within a shard_map or auto_axes.
        elif context.manual_axes:
            return whole(self, shape, experts, key)
        elif isinstance(own, Mesh):
            sharding = NamedSharding(own, spec)
        return jax.jit(_create_split, static_argnums=range(5), out_shardings=sharding)(
            mesh, spec, self, shape, experts, key
        )


def _create_split(
    mesh: AbstractMesh,
    spec: P,
    factory: ParamFactory,
    shape: tuple[int, ...],
    experts: int | None,
    key: Any,
) -> jax.Array:
    """Within another jit, `out_shardings` does not reach the type, which rules Explicit axes."""
    free = (*mesh.auto_axes, *mesh.explicit_axes)

    def create(key: Any) -> jax.Array:
        array = _create(factory, shape, experts, key)
        return jax.lax.with_sharding_constraint(array, restricted(spec, free)) if free else array

    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return create(key)
        # A reshard would come after every device had made every expert.
        typed = restricted(spec, mesh.explicit_axes)
        return jax.sharding.auto_axes(create, axes=mesh.explicit_axes, out_sharding=typed)(key)


def _create(
    factory: ParamFactory, shape: tuple[int, ...], experts: int | None, key: Any
) -> jax.Array:
    def one(key: jax.Array) -> jax.Array:
        # As a matrix, so that an initializer finds the fan-in where it expects to.
        matrix = shape[0], math.prod(shape[1:])
        return factory.kernel_init(key, matrix, factory.dtype).reshape(shape)

    if experts is None:
        return jnp.zeros(shape, factory.dtype) if key is None else one(key)
    padded = experts_per_rank(experts, factory.group.size) * factory.group.size
    if key is None:
        return jnp.zeros((padded, *shape), factory.dtype)
    stack = jax.vmap(one)(jax.random.split(key, experts))
    return jnp.pad(stack, [(0, padded - experts)] + [(0, 0)] * len(shape))


class Weights(nnx.Module):
    """The parameters of a two-layer network, or of a stack of them."""

    def __init__(
        self,
        factory: ParamFactory,
        shape: tuple[int, int, int],
        experts: int | None,
        use_bias: bool,
        rngs: nnx.Rngs,
    ) -> None:
        hidden, parts, intermediate = shape
        self.w_in = factory.param("w_in", shape, rngs.params(), experts)
        self.w_out = factory.param("w_out", (intermediate, hidden), rngs.params(), experts)
        if use_bias:
            self.b_in = factory.param("b_in", (parts, intermediate), None, experts)
            self.b_out = factory.param("b_out", (hidden,), None, experts)
