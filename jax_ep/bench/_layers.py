"""The whole layer, router included: `nn.MoE`, plain JAX's, and a dense one to check them by."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

import jax_ep
from jax_ep._common import compat
from jax_ep._experts.feed_forward import CONTRACTED
from jax_ep._moe import logits
from jax_ep.bench._baseline import Plain
from jax_ep.bench._case import Case
from jax_ep.bench._ranks import AXIS, Ranks

# (ids to replay or None, x, params) -> (y, (ids, rounds)). Arrays are [R, T, ...].
Layer = Callable[..., tuple[jax.Array, Any]]

HAS_FLAX = importlib.util.find_spec("flax") is not None


class _Exact(Case):
    """The baseline is told the fullest rank's load, so it has next to no unused rows."""

    @property
    def capacity(self) -> int:
        return -(-int(self.traffic.sum(0).max()) // 128) * 128


@dataclasses.dataclass(frozen=True)
class Model:
    """A case's layer. Its parameters have the names and shapes of `nn.MoE`'s."""

    case: Case
    ranks: Ranks
    network: jax_ep.FeedForward
    intermediate: int
    shared: int
    use_bias: bool
    lora_rank: int = 0

    @property
    def operations(self) -> int:
        """Of the experts' products, forward and backward, on all ranks."""
        case, inner = self.case, self.case.slots * self.intermediate + self.shared
        return 6 * (self.network._parts + 1) * case.ranks * case.tokens * case.hidden * inner

    @property
    def least_saved(self) -> int:
        """The bytes of x and of the first product."""
        case, inner = self.case, self.case.slots * self.intermediate + self.shared
        width = case.hidden + self.network._parts * inner
        return case.ranks * case.tokens * width * case.dtype.itemsize

    def inputs(self, seed: int = 0) -> tuple[jax.Array, jax.Array, Any]:
        """A cotangent, x and the parameters."""
        case, parts, hidden = self.case, self.network._parts, self.case.hidden

        def normal(fan_in: int, *shape: int, split: bool = True) -> jax.Array:
            nonlocal seed
            mesh, seed = self.ranks.mesh, seed + 1
            sharding = mesh and NamedSharding(mesh, jax.P(*[AXIS] * split))
            draw = jax.jit(_normal, static_argnums=(1, 2), out_shardings=sharding)
            return draw(seed, shape, case.dtype, fan_in**-0.5)

        def network(width: int, *stack: int) -> dict[str, jax.Array]:
            return {
                "w_in": normal(hidden, *stack, hidden, parts, width, split=bool(stack)),
                "w_out": normal(width, *stack, width, hidden, split=bool(stack)),
            }

        count = case.ranks * case.local_experts
        params: Any = {"router_kernel": normal(hidden, hidden, case.experts, split=False)}
        params["experts"] = network(self.intermediate, count)
        if self.use_bias:
            params["router_bias"] = normal(hidden, case.experts, split=False)
            params["experts"]["b_in"] = normal(hidden, count, parts, self.intermediate)
            params["experts"]["b_out"] = normal(hidden, count, hidden)
        if rank := self.lora_rank:
            inner = self.intermediate
            shapes = {"in_a": (hidden, rank), "in_b": (rank, parts, inner)}
            for name, shape in (shapes | {"out_a": (inner, rank), "out_b": (rank, hidden)}).items():
                factor = normal(hidden, count, *shape).astype(jnp.float32)
                params["experts"][f"lora_{name}"] = factor
        if self.shared:
            params["shared"] = network(self.shared)
        dy, x = (normal(1, case.ranks, case.tokens, hidden) for _ in range(2))
        return dy, x, params

    def library(
        self,
        group: jax_ep.Group,
        capacity_factor: float | None,
        fp8: bool = False,
        stored: bool = False,
    ) -> Layer:
        """`nn.MoE`, or without Flax its parts. With `stored`, it takes what `in_fp8` gives."""
        case = self.case
        options = jax_ep.MoEOptions(capacity_factor=capacity_factor, fp8_matmul=fp8)

        def parts(ids: Any, x: jax.Array, params: Any) -> Any:
            routing = self._route(ids, x, params)
            given = x, routing.expert_ids, routing.weights, self.network, params["experts"]
            y, stats = jax_ep.moe(*given, group=group, num_experts=case.experts, options=options)
            return self._with_shared(y, x, params), (routing.expert_ids, stats.rounds)

        if not HAS_FLAX:
            return parts
        from flax import nnx

        from jax_ep import nn

        def make() -> nn.MoE:
            layer = nn.MoE(
                *(case.hidden, self.intermediate, case.experts),
                router=self._router(),
                group=group,
                rngs=nnx.Rngs(0),
                options=options,
                activation=self.network.activation,
                gated=self.network.gated,
                use_bias=self.use_bias,
                shared_intermediate=self.shared,
                param_dtype=case.dtype,
                lora_rank=self.lora_rank,
            )
            if stored:
                layer.quantize("fp8")
            return layer

        graph, _ = nnx.split(nnx.eval_shape(make))

        def module(ids: Any, x: jax.Array, params: Any) -> Any:
            y, stats = nnx.merge(graph, params)(x, expert_ids=ids, return_routing=True)
            assert stats.routing is not None
            return y, (stats.routing.expert_ids, stats.rounds)

        return module

    def plain(self, case: Case) -> Layer:
        """For the routing of `case`, which it replays."""
        fields = {field.name: getattr(case, field.name) for field in dataclasses.fields(case)}
        exchange = Plain(_Exact(**fields), self.ranks)

        def on_rank(ids: jax.Array, x: jax.Array, weights: jax.Array, params: Any) -> jax.Array:
            rows, plan = exchange.dispatch(x, ids)
            return exchange.combine(self.network(params, rows, plan.counts), plan, weights)

        # Differentiated inside the map, since the baseline's backward pass names its axis.
        experts = jax.custom_vjp(self.ranks.jit(on_rank))
        experts.defvjp(
            self.ranks.jit(lambda ids, *rest: jax.vjp(functools.partial(on_rank, ids), *rest)),
            lambda pull_back, dy: (None, *self.ranks.jit(lambda f, dy: f(dy))(pull_back, dy)),
        )

        def layer(ids: jax.Array, x: jax.Array, params: Any) -> Any:
            own = jax.tree.map(lambda w: w.reshape(case.ranks, -1, *w.shape[1:]), params["experts"])
            y = experts(ids, x, self._route(ids, x, params).weights, own)
            return self._with_shared(y, x, params), (ids, jnp.int32(1))

        return layer

    def first_experts(self, ids: jax.Array, x: jax.Array, params: Any) -> Any:
        """The right result if slot k picks expert k, with no dispatch and no grouped matmul."""

        @jax.checkpoint
        def term(weights: jax.Array, expert: Any) -> jax.Array:
            h = jnp.tensordot(x, expert["w_in"], 1)
            h = (h + expert["b_in"][None, None] if self.use_bias else h).astype(jnp.float32)
            y = self.network._activate(*jnp.unstack(h, axis=2)).astype(x.dtype) @ expert["w_out"]
            y = y + expert["b_out"][None, None] if self.use_bias else y
            return y.astype(jnp.float32) * weights[..., None]

        weights = jnp.moveaxis(self._route(ids, x, params).weights, -1, 0)
        chosen = jax.tree.map(lambda w: w[: self.case.slots], params["experts"])
        start = jnp.zeros_like(x, jnp.float32)
        y, _ = jax.lax.scan(lambda y, own: (y + term(*own), None), start, (weights, chosen))
        return self._with_shared(y.astype(x.dtype), x, params), (ids, jnp.int32(1))

    def router(self, ids: Any, x: jax.Array, params: Any) -> Any:
        """The router alone. Its weights and losses stand for y."""
        routing = self._route(ids, x, params)
        y = routing.weights + routing.balance_loss + routing.z_loss
        return y, (routing.expert_ids, jnp.int32(0))

    def _router(self) -> jax_ep.Router:
        return jax_ep.Router(top_k=self.case.slots, normalize=self.case.slots > 1)

    def _route(self, ids: Any, x: jax.Array, params: Any) -> jax_ep.Routing:
        scores = logits.project(jax.lax.collapse(x, 0, 2), params["router_kernel"])
        if self.use_bias:
            scores += params["router_bias"][None].astype(jnp.float32)
        return self._router()(scores.reshape(*x.shape[:2], -1), expert_ids=ids)

    def _with_shared(self, y: jax.Array, x: jax.Array, params: Any) -> jax.Array:
        return y + self.network._dense(params["shared"], x) if self.shared else y


def _normal(seed: jax.Array, shape: tuple[int, ...], dtype: Any, scale: jax.Array) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), shape) * scale).astype(dtype)


def in_fp8(params: Any) -> Any:
    """The parameters of a layer whose experts are stored in FP8."""
    experts = dict(params["experts"])
    for name in ("w_in", "w_out"):
        w = jax_ep.QuantizedWeights.quantize(experts[name], "fp8", CONTRACTED[name])
        experts[name] = {"values": w.values, "scales": w.scales} if HAS_FLAX else w
    return params | {"experts": experts}


def stacked(layer: Layer) -> Layer:
    """Takes a list of layers' parameters, and runs them one after another, unrolled."""

    def stack(ids: Any, x: jax.Array, each: list[Any]) -> Any:
        for params in each:
            y, extra = layer(ids, x, params)
            x += y / len(each)
        return x, extra

    return stack


def step(layer: Layer) -> Any:
    """A jitted function of (ids, dy, x, params) that gives ((y, all gradients), (ids, rounds))."""

    def forward_and_backward(ids: Any, dy: jax.Array, *primals: Any) -> Any:
        y, pull_back, extra = jax.vjp(lambda *p: layer(ids, *p), *primals, has_aux=True)
        # As in training, the backward pass cannot start until the output is there.
        y, dy = jax.lax.optimization_barrier((y, dy))
        return (y, pull_back(dy)), extra

    return jax.jit(forward_and_backward)


def saved_bytes(layer: Layer, ids: Any, x: jax.Array, params: Any) -> int:
    """What the backward pass keeps, but for the parameters and what is made of them alone."""

    def residuals(x: jax.Array, params: Any) -> Any:
        return jax.vjp(lambda *p: layer(ids, *p)[0], x, params)[1]

    jaxpr = jax.make_jaxpr(residuals)(x, params).jaxpr
    kept = {
        id(var): var.aval
        for var in jaxpr.outvars
        if compat.dce_jaxpr(jaxpr, [other is var for other in jaxpr.outvars])[1][0]
    }
    return sum(aval.size * aval.dtype.itemsize for aval in kept.values())


@jax.jit
def error(found: Any, expected: Any) -> jax.Array:
    """The largest difference in any array, over that array's largest magnitude."""

    def one(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.nan_to_num(jnp.abs(a - b), nan=jnp.inf).max() / jnp.abs(b).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(one, found, expected))).max()
