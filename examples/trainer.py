"""The model and its optimiser, sharded over the ranks, and the jitted steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from moe_model import Config, LanguageModel, Placements
from ranks import Ranks

import jax_ep

LEARNING_RATE = 1e-2
BALANCE_WEIGHT = 0.02

State = tuple[Any, Any]  # The parameters, as nested dictionaries, and the optimiser's state.


def loss_fn(
    graph: nnx.GraphDef, params: Any, placements: Placements, windows: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    logits, stats = nnx.merge(graph, params)(windows[:, :-1], placements)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
    balance_loss = stats.balance_loss.mean()
    load = stats.load / stats.load.sum(-1, keepdims=True)
    metrics = {"loss": loss, "balance_loss": balance_loss, "expert_load": load}
    return loss + BALANCE_WEIGHT * balance_loss, metrics


class Trainer:
    """Call `initialize` or `restore` first."""

    state: State

    def __init__(self, config: Config, ranks: Ranks, steps: int) -> None:
        self.config, self.ranks = config, ranks
        self.placements: Placements = [None] * config.layers
        schedule = optax.warmup_cosine_decay_schedule(
            LEARNING_RATE / 10, LEARNING_RATE, steps // 10, steps, LEARNING_RATE / 10
        )
        self.adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))
        graph, variables = nnx.split(nnx.eval_shape(lambda: self._new_model(0)))
        params = nnx.to_pure_dict(variables)

        # The experts' weights and Adam moments are split over the ranks; the rest is replicated.
        def sharded(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = ranks.split if "experts" in jax.tree_util.keystr(path) else ranks.whole
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        shapes = jax.eval_shape(self.adam.init, params)
        self.shapes = jax.tree.map_with_path(sharded, (params, shapes))
        self.shardings = jax.tree.map(lambda shape: shape.sharding, self.shapes)
        loss = functools.partial(loss_fn, graph)

        @functools.partial(jax.jit, out_shardings=(self.shardings, ranks.whole), donate_argnums=0)
        def train_step(state: State, placements: Placements, windows: jax.Array) -> Any:
            params, moments = state
            grads, metrics = jax.grad(loss, has_aux=True)(params, placements, windows)
            updates, moments = self.adam.update(grads, moments)
            return (optax.apply_updates(params, updates), moments), metrics

        @functools.partial(jax.jit, out_shardings=ranks.whole)
        def eval_step(state: State, placements: Placements, windows: jax.Array) -> Any:
            return loss(state[0], placements, windows)[1]

        self._train_step, self._eval_step = train_step, eval_step

    def initialize(self, seed: int) -> None:
        def create() -> State:
            params = nnx.to_pure_dict(nnx.state(self._new_model(seed)))
            return params, self.adam.init(params)

        self.state = jax.jit(create, out_shardings=self.shardings)()

    def train(self, windows: np.ndarray) -> dict[str, Any]:
        self.state, metrics = self._train_step(self.state, self.placements, self._shard(windows))
        return self._fetch(metrics)

    def evaluate(self, windows: np.ndarray) -> dict[str, Any]:
        return self._fetch(self._eval_step(self.state, self.placements, self._shard(windows)))

    def rebalance(self, loads: np.ndarray, spare: int) -> None:
        """Plans from loads [steps, layers, E], and moves the weights and their Adam moments."""
        size = self.ranks.group.size
        new = [jax_ep.Placement.plan(own, size, spare=spare) for own in loads.swapaxes(0, 1)]
        self.state, self.placements = self._moved(new), new

    def saved_arrays(self) -> dict[str, Any]:
        """What a checkpoint holds. The experts are in order, so it fits any ranks and placement."""
        return _saved(self._moved([None] * self.config.layers))

    def saved_shapes(self) -> dict[str, Any]:
        return _saved(self.shapes)

    def restore(self, arrays: dict[str, Any], step: int) -> None:
        def assemble(params: Any, mu: Any, nu: Any) -> State:
            fresh = self.adam.init(params)
            return params, optax.tree_utils.tree_set(fresh, count=jnp.int32(step), mu=mu, nu=nu)

        self.state = jax.jit(assemble, out_shardings=self.shardings)(**arrays)
        self.placements = [None] * self.config.layers

    def _new_model(self, seed: int) -> LanguageModel:
        return LanguageModel(self.config, self.ranks.group, nnx.Rngs(seed))

    def _moved(self, placements: Placements) -> State:
        state = self.state
        for layer, (old, new) in enumerate(zip(self.placements, placements, strict=True)):
            state = jax_ep.move_experts(state, old, new, where=_experts_of(layer))
        return state

    def _shard(self, windows: np.ndarray) -> jax.Array:
        """Every process draws the same global batch and keeps its own ranks' part."""
        return jax.make_array_from_callback(windows.shape, self.ranks.split, lambda i: windows[i])

    def _fetch(self, metrics: dict[str, jax.Array]) -> dict[str, Any]:
        # With few cores, steps queued ahead can starve a CPU collective until it times out.
        jax.block_until_ready((self.state, metrics))
        # An exchange that failed on the device gives NaN. This raises its cause.
        self.ranks.group.check()
        fullest = list(map(self._fullest, np.asarray(metrics["expert_load"]), self.placements))
        values = metrics | {"fullest_rank": np.mean(fullest)}
        return {name: np.asarray(value).tolist() for name, value in values.items()}

    def _fullest(self, load: np.ndarray, placement: jax_ep.Placement | None) -> float:
        """The fullest rank's rows over the mean, if each replica got exactly its share."""
        held = load if placement is None else load[placement.experts] * placement.shares
        return held.reshape(self.ranks.group.size, -1).sum(axis=1).max() * self.ranks.group.size


def _experts_of(layer: int) -> Callable[[str], bool]:
    return lambda path: f"blocks/{layer}/moe/experts/" in path


def _saved(state: State) -> dict[str, Any]:
    """By name, since the nesting of optax's state is not ours to keep."""
    params, moments = state
    named = {name: optax.tree_utils.tree_get(moments, name) for name in ("mu", "nu")}
    return {"params": params} | named
