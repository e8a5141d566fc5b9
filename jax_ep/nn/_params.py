"""Creates parameters on the ranks that will hold them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jax_ep._group import Group
from jax_ep._spec import experts_per_rank

Initializer = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Maker:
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
        mesh, sharding = self.group._mesh, None
        if isinstance(mesh, Mesh) and not jax.sharding.get_abstract_mesh().manual_axes:
            sharding = NamedSharding(mesh, self.spec(name, experts is not None))
        return jax.jit(_create, static_argnums=(0, 1, 2), out_shardings=sharding)(
            self, shape, experts, key
        )


def _create(maker: Maker, shape: tuple[int, ...], experts: int | None, key: Any) -> jax.Array:
    def one(key: jax.Array) -> jax.Array:
        # As a matrix, so that an initializer finds the fan-in where it expects to.
        matrix = shape[0], math.prod(shape[1:])
        return maker.kernel_init(key, matrix, maker.dtype).reshape(shape)

    if experts is None:
        return jnp.zeros(shape, maker.dtype) if key is None else one(key)
    padded = experts_per_rank(experts, maker.group.size) * maker.group.size
    if key is None:
        return jnp.zeros((padded, *shape), maker.dtype)
    stack = jax.vmap(one)(jax.random.split(key, experts))
    return jnp.pad(stack, [(0, padded - experts)] + [(0, 0)] * len(shape))


class Weights(nnx.Module):
    """The parameters of a two-layer network, or of a stack of them."""

    def __init__(
        self,
        maker: Maker,
        shape: tuple[int, int, int],
        experts: int | None,
        use_bias: bool,
        rngs: nnx.Rngs,
    ) -> None:
        hidden, parts, intermediate = shape
        self.w_in = maker.param("w_in", shape, rngs.params(), experts)
        self.w_out = maker.param("w_out", (intermediate, hidden), rngs.params(), experts)
        if use_bias:
            self.b_in = maker.param("b_in", (parts, intermediate), None, experts)
            self.b_out = maker.param("b_out", (hidden,), None, experts)
