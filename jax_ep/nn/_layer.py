"""A router, its experts and a shared expert, as one module."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jax_ep._common import checks
from jax_ep._common.axes import Axes
from jax_ep._experts.feed_forward import FeedForward
from jax_ep._moe import arguments
from jax_ep._moe.layer import Layer, MoEStats, Routed
from jax_ep._moe.options import MoEOptions
from jax_ep._moe.rounds import Round
from jax_ep._moe.router import Router, token_mask
from jax_ep._placement import Placement
from jax_ep._runtime.group import Group
from jax_ep.nn import _settings as settings
from jax_ep.nn._params import Initializer, ParamFactory, Weights

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class SelectionBias(nnx.Variable[jax.Array]):
    """The router's selection bias. It is no `nnx.Param`, so optimisers leave it alone."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stats(MoEStats):
    """`MoEStats`, with the `balance_loss` and `z_loss` of `Routing` over the same tokens."""

    balance_loss: jax.Array
    z_loss: jax.Array


class MoE(nnx.Module):
    """An expert-parallel feed-forward layer. By default it drops nothing.

    Parameters are created on the group's mesh. `router_kernel` is [H, E], `experts.w_in` is
    [R·L, H, 2, F] with the gate first ([R·L, H, 1, F] if not gated), and `experts.w_out` is
    [R·L, F, H]. `shared` has the same two without the first axis.

    Args:
      hidden: H, the width of the tokens.
      intermediate: F, the width inside an expert.
      num_experts: E.
      router: how logits become expert ids and weights.
      group: the ranks that hold the experts.
      rngs: for the parameters.
      options: the capacity, and how tokens are split and sent.
      activation: applied to the gate, or if there is none to the first matmul's result. It is a
        function, not a module.
      gated: True gives `activation(gate) * up`. A function of (gate, up) replaces that.
      use_bias: adds `router_bias`, `experts.b_in` and `experts.b_out`.
      selection_bias: adds a `SelectionBias` of that name, which `update_bias` trains.
      shared_intermediate: the width inside an expert that every token passes; 0 for none.
      shared_gate: scales the shared expert by the sigmoid of x times `shared_gate`, [H, 1].
      latent: the width that routed experts work at, between `latent_in` and `latent_out`.
      tensor_axis: the mesh axis that F is split over.
      fsdp_axis: the mesh axis that the experts' H is stored split over, and gathered for use.
      dtype: of the experts' arithmetic and the output; by default x's. The router uses float32.
      param_dtype: of the parameters.
      kernel_init: initialises each matrix.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        *,
        router: Router,
        group: Group,
        rngs: nnx.Rngs,
        options: MoEOptions = MoEOptions(),  # noqa: B008 (it is frozen)
        activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
        gated: bool | Callable[[jax.Array, jax.Array], jax.Array] = True,
        use_bias: bool = False,
        selection_bias: bool = False,
        shared_intermediate: int = 0,
        shared_gate: bool = False,
        latent: int | None = None,
        tensor_axis: str | None = None,
        fsdp_axis: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
    ) -> None:
        checks.instance("router", router, Router, "jax_ep.Router(top_k=8)")
        checks.instance("group", group, Group, "jax_ep.Group(mesh, axis)")
        checks.instance("options", options, MoEOptions, "jax_ep.MoEOptions()")
        checks.instance("rngs", rngs, nnx.Rngs, "nnx.Rngs(0)")
        self.hidden = checks.integer("hidden", hidden, 1)
        self.num_experts = checks.integer("num_experts", num_experts, 1, 2**24)
        router._check_experts(num_experts)
        width = hidden if latent is None else checks.integer("latent", latent, 1)
        intermediate = checks.integer("intermediate", intermediate, 1)
        checks.integer("shared_intermediate", shared_intermediate, 1 if shared_gate else 0)
        settings.function("activation", activation)
        settings.function("kernel_init", kernel_init, "nnx.initializers.lecun_normal()")
        for name, flag in ("use_bias", use_bias), ("selection_bias", selection_bias):
            checks.flag(name, flag)
        checks.flag("shared_gate", shared_gate)
        if dtype is not None:
            settings.dtype("dtype", dtype, checks.ROW_DTYPES)
        settings.dtype("param_dtype", param_dtype, (*checks.ROW_DTYPES, jnp.dtype("float64")))
        settings.axis(
            "tensor_axis",
            tensor_axis,
            group,
            {"intermediate": intermediate, "shared_intermediate": shared_intermediate},
        )
        stored = {"hidden": hidden if latent is None or shared_intermediate else 0}
        settings.axis("fsdp_axis", fsdp_axis, group, stored | {"latent": latent or 0})
        if tensor_axis is not None and tensor_axis == fsdp_axis:
            raise ValueError(
                f"expected tensor_axis and fsdp_axis to differ, found {tensor_axis!r} for both. "
                "Give each a mesh axis of its own."
            )
        if callable(gated):
            settings.function("gated", gated)
        else:
            checks.flag("gated", gated)
        if options.fp8 is not None and not options.fp8.dequantize:
            raise ValueError(
                "expected rows that grouped_matmul can take, found FP8(dequantize=False). Pass "
                "FP8(), or give an FP8 matmul to jax_ep.moe."
            )
        self.router, self.group, self.options, self.dtype = router, group, options, dtype
        self._network = FeedForward(activation, gated, tensor_axis)
        self._factory = factory = ParamFactory(
            group, kernel_init, param_dtype, tensor_axis, fsdp_axis
        )

        parts = self._network.parts
        self.router_kernel = factory.param("router_kernel", (hidden, num_experts), rngs.params())
        self.experts = Weights(factory, (width, parts, intermediate), num_experts, use_bias, rngs)
        if use_bias:
            self.router_bias = factory.param("router_bias", (num_experts,), None)
        if selection_bias:
            # Steps of 1e-3 would be lost in bfloat16.
            zeros = factory.array("selection_bias", (num_experts,), None).astype(jnp.float32)
            self.selection_bias = SelectionBias(zeros)
        if shared_intermediate:
            self.shared = Weights(factory, (hidden, parts, shared_intermediate), None, False, rngs)
        if shared_gate:
            self.shared_gate = factory.param("shared_gate", (hidden, 1), rngs.params())
        if latent is not None:
            self.latent_in = factory.param("latent_in", (hidden, latent), rngs.params())
            self.latent_out = factory.param("latent_out", (latent, hidden), rngs.params())

    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, placement: Placement | None = None
    ) -> tuple[jax.Array, Stats]:
        """Maps [..., H] tokens, global or one rank's, to [..., H].

        Call it under `jit`, since every eager call compiles again.

        Args:
          x: the tokens.
          mask: bool[...], False for padding. Such tokens may hold NaN. They give zeros, and count
            in no statistic.
          placement: a `Placement`, with `experts` in its order.
        """
        x = arguments.activations(x)
        if x.shape[-1] != self.hidden:
            raise ValueError(
                f"expected x of shape [..., {self.hidden}], found {x.shape}. "
                "Pass tokens with all their channels, last."
            )
        dtype = jnp.dtype(self.dtype or x.dtype)
        params = nnx.to_pure_dict(nnx.state(self, (nnx.Param, SelectionBias)))
        for name in sorted(params.keys() & {"experts", "shared", "latent_in", "latent_out"}):
            # Before FSDP gathers them.
            params[name] = jax.tree.map(lambda array: array.astype(dtype), params[name])
        specs = _specs(dataclasses.replace(self._factory, fsdp_axis=None), params)
        one_round = Round(
            self.group, self.num_experts, self._network, self.options, unique_ids=True
        )
        layer = Layer(one_round, _Body(self.router, self._network, dtype))
        return layer([x, token_mask(mask, x)[..., None]], params, specs, placement)

    def update_bias(self, load: ArrayLike, rate: ArrayLike = 1e-3) -> None:
        """Applies `Router.update_bias` to the selection bias. Call it once for each step."""
        if not hasattr(self, "selection_bias"):
            raise ValueError(
                "expected a layer with a selection bias, found none. Pass selection_bias=True."
            )
        self.selection_bias[...] = self.router.update_bias(self.selection_bias[...], load, rate)

    def partition_specs(self) -> nnx.State:
        """A `PartitionSpec` for each variable of `nnx.state(self)`: how it is stored.

        The leading axes of a stack of layers, as `nnx.vmap` makes it, are not split.
        """
        stack = [None] * (len(self.router_kernel.shape) - 2)
        return jax.tree.map(lambda spec: P(*stack, *spec), _specs(self._factory, nnx.state(self)))


@dataclasses.dataclass(frozen=True)
class _Body:
    """What one rank does around its routed experts."""

    router: Router
    network: FeedForward
    dtype: jnp.dtype

    def __call__(
        self, routed: Routed, tokens: Any, params: dict[str, Any], axes: Axes
    ) -> tuple[jax.Array, Stats]:
        x, real = tokens
        x = jnp.where(real, x, 0)
        with jax.named_scope("router"):
            logits = _exact_dot(x, params["router_kernel"]) + params.get("router_bias", 0)
            bias = params.get("selection_bias")
            routing = self.router(logits, bias=bias, mask=real[:, 0], axis_name=axes)
        x = x.astype(self.dtype)
        shared = None
        if "shared" in params:
            shared = Partial(self._shared, params["shared"], params.get("shared_gate"), x, real)
        latent = "latent_in" in params
        y, stats = routed(
            (x @ params["latent_in"] if latent else x, routing.expert_ids, routing.weights),
            None if latent else shared,
        )
        if latent:
            y = y @ params["latent_out"] + (0 if shared is None else shared())
        return y, Stats(**vars(stats), balance_loss=routing.balance_loss, z_loss=routing.z_loss)

    def _shared(
        self, params: Any, gate: jax.Array | None, x: jax.Array, real: jax.Array
    ) -> jax.Array:
        with jax.named_scope("shared_expert"):
            y = self.network.dense(params, x)
            if gate is not None:
                y *= jax.nn.sigmoid(_exact_dot(x, gate)).astype(y.dtype)
            return jnp.where(real, y, 0)


def _specs(factory: ParamFactory, tree: Any) -> Any:
    def spec(path: Any, _: Any) -> P:
        names = [key.key for key in path if isinstance(key, jax.tree_util.DictKey)]
        return factory.spec(names[-1], stacked=names[0] == "experts")

    return jax.tree.map_with_path(spec, tree)


def _exact_dot(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """In float32 proper: a GPU's default rounds operands to ten bits, which flips close choices."""
    return jnp.dot(x, kernel, precision="highest", preferred_element_type=jnp.float32)
