"""The whole layer on one rank: the library's, plain JAX's, and a dense one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import jax_ep
from jax_ep._experts.feed_forward import FeedForward
from jax_ep._moe.rounds import Round
from jax_ep._moe.schedule import run_rounds
from jax_ep.bench._baseline import Plain
from jax_ep.bench._case import Case
from jax_ep.bench._ranks import AXIS, Ranks

# (ids, x, weights, params) -> (y, rounds)
Layer = Callable[..., tuple[jax.Array, Any]]

_NETWORK = FeedForward()


class _Exact(Case):
    """The baseline is told the fullest rank's load, so it has next to no unused rows."""

    @property
    def capacity(self) -> int:
        return -(-int(self.traffic.sum(0).max()) // 128) * 128


def inputs(case: Case, ranks: Ranks, intermediate: int, shared: int) -> tuple[Any, ...]:
    """The arguments of a `step`, for all ranks."""

    def draw(rank: jax.Array) -> tuple[Any, ...]:
        keys = iter(jax.random.split(jax.random.key(rank), 6))

        def normal(fan_in: int, *shape: int) -> jax.Array:
            return jax.random.normal(next(keys), shape, case.dtype) * fan_in**-0.5

        def network(width: int, *stack: int) -> dict[str, jax.Array]:
            return {
                "w_in": normal(case.hidden, *stack, case.hidden, 2, width),
                "w_out": normal(width, *stack, width, case.hidden),
            }

        params = {"experts": network(intermediate, case.local_experts)}
        if shared:
            params["shared"] = network(shared)
        return normal(1, case.tokens, case.hidden), normal(1, case.tokens, case.hidden), params

    ids, weights = map(ranks.put, case.routing)
    dy, x, params = ranks.jit(lambda _: draw(jax.lax.axis_index(AXIS)))(ids)
    return dy, ids, x, weights, params


def step(layer: Layer) -> Callable[..., Any]:
    """Gives ((y, all gradients), rounds)."""

    def forward_and_backward(dy: jax.Array, ids: jax.Array, *primals: Any) -> Any:
        y, pull_back, rounds = jax.vjp(lambda *p: layer(ids, *p), *primals, has_aux=True)
        # As in training, the backward pass cannot start until the output is there.
        y, dy = jax.lax.optimization_barrier((y, dy))
        return (y, pull_back(dy)), rounds

    return forward_and_backward


def library(case: Case, group: jax_ep.Group, capacity_factor: float | None) -> Layer:
    """What `moe` and `nn.MoE` run on each rank, after the router."""
    options = jax_ep.MoEOptions(capacity_factor=capacity_factor)
    one_round = Round(group, case.experts, _NETWORK, options)

    def layer(ids: jax.Array, x: jax.Array, weights: jax.Array, params: Any) -> Any:
        shared = Partial(_NETWORK.dense, params["shared"], x) if "shared" in params else None
        tokens = x, ids, weights
        y, stats = run_rounds(one_round, tokens, params["experts"], None, (), (AXIS,), shared)
        return y, stats.rounds

    return layer


def plain(case: Case, ranks: Ranks) -> Layer:
    fields = {field.name: getattr(case, field.name) for field in dataclasses.fields(case)}
    exchange = Plain(_Exact(**fields), ranks)

    def layer(ids: jax.Array, x: jax.Array, weights: jax.Array, params: Any) -> Any:
        rows, plan = exchange.dispatch(x, ids)
        rows = _NETWORK(params["experts"], rows, plan.counts)
        return _with_shared(exchange.combine(rows, plan, weights), params, x), jnp.int32(1)

    return layer


def first_expert(ids: jax.Array, x: jax.Array, weights: jax.Array, params: Any) -> Any:
    """The right result if every slot picks expert 0, with no dispatch and no grouped matmul."""
    on_first = jax.lax.axis_index(AXIS) == 0
    own = {name: jnp.where(on_first, w[0], 0) for name, w in params["experts"].items()}
    expert = {name: jax.lax.all_gather(w, AXIS)[0] for name, w in own.items()}
    y = _NETWORK.dense(expert, x) * weights.sum(1, keepdims=True)
    return _with_shared(y.astype(x.dtype), params, x), jnp.int32(1)


def _with_shared(y: jax.Array, params: Any, x: jax.Array) -> jax.Array:
    return y + _NETWORK.dense(params["shared"], x) if "shared" in params else y


@jax.jit
def error(found: Any, expected: Any) -> jax.Array:
    """The largest difference in any array, over that array's largest magnitude."""

    def one(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.nan_to_num(jnp.abs(a - b), nan=jnp.inf).max() / jnp.abs(b).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(one, found, expected))).max()
