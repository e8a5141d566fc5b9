"""Granite's decoder on `jax_ep.nn.MoE`, with a KV cache. Only the experts are split over ranks."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from granite_files import Config
from granite_weights import Weights
from ranks import Ranks

import jax_ep
import jax_ep.nn

# A long prompt goes in this many tokens at a time, which bounds the attention's memory.
CHUNK = 512

Cache = list[jax.Array]  # For each layer, keys and values as [2, length, KV heads, head size].


class Granite:
    def __init__(self, config: Config, weights: Weights, ranks: Ranks) -> None:
        self.config, self.weights, self.ranks = config, weights, ranks
        layer = nnx.eval_shape(
            lambda: jax_ep.nn.MoE(
                config.hidden_size,
                config.intermediate_size,
                config.num_local_experts,
                router=jax_ep.Router(top_k=config.num_experts_per_tok),
                group=ranks.group,
                rngs=nnx.Rngs(0),
            )
        )
        jit = functools.partial(jax.jit, out_shardings=ranks.whole)
        # All layers share one program, so compiling takes no longer for a deep model.
        self._block = jit(functools.partial(_block, config, nnx.graphdef(layer)), donate_argnums=2)
        self._embed = jit(lambda table, ids: table[ids] * config.embedding_multiplier)
        self._head = jit(functools.partial(_head, config), static_argnums=3)

    def new_cache(self, length: int) -> Cache:
        shape = 2, length, self.config.num_key_value_heads, self.config.head_size
        dtype = self.weights["embedding"].dtype
        return [jnp.zeros(shape, dtype, device=self.ranks.whole) for _ in self.weights["blocks"]]

    def logits(self, ids: Sequence[int], cache: Cache, start: int, last: int = 1) -> np.ndarray:
        """Appends tokens to the cache at `start`, and gives the logits after the `last` of them."""
        x = self._embed(self.weights["embedding"], np.array(ids, np.int32))
        for i, weights in enumerate(self.weights["blocks"]):
            x, cache[i] = self._block(weights, x, cache[i], start)
            if jax.default_backend() == "cpu":
                # With few cores, calls queued ahead can starve a collective until it times out.
                x.block_until_ready()
        logits = np.asarray(self._head(self.weights["norm"], self.weights["head"], x, last))
        # An exchange that failed on the device gives NaN. This raises its cause.
        self.ranks.group.check()
        return logits

    def generate(self, prompt: Sequence[int], most: int) -> Iterator[int]:
        """Yields the likeliest next token, up to `most` times or until the end of the text."""
        cache, start, pending = self.new_cache(len(prompt) + most), 0, prompt
        for _ in range(most):
            for i in range(0, len(pending), CHUNK):
                (logits,) = self.logits(pending[i : i + CHUNK], cache, start + i)
            if not np.isfinite(logits).all():
                raise FloatingPointError("The logits are not finite. Try --dtype float32.")
            token = int(logits.argmax())
            if token in self.config.eos_token_id:
                return
            yield token
            start, pending = start + len(pending), [token]


def _block(
    config: Config, moe: nnx.GraphDef, w: Weights, x: jax.Array, cache: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    y, cache = _attend(config, w, _norm(config, w["attention_norm"], x), cache, start)
    x += config.residual_multiplier * y
    y, _ = nnx.merge(moe, w["moe"])(_norm(config, w["moe_norm"], x))
    return x + config.residual_multiplier * y, cache


def _attend(
    config: Config, w: Weights, x: jax.Array, cache: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    positions = start + jnp.arange(len(x))
    q, k, v = ((x @ w[name]).reshape(len(x), -1, config.head_size) for name in "qkv")
    q, k = _rotate(config, q, positions), _rotate(config, k, positions)
    cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([k, v]), start, axis=1)
    # Several query heads, g, share each head of the cache, n.
    q = q.reshape(len(x), config.num_key_value_heads, -1, config.head_size)
    scores = jnp.einsum("tngd,snd->ngts", q, cache[0], preferred_element_type=jnp.float32)
    seen = jnp.arange(cache.shape[1]) <= positions[:, None]
    attention = jax.nn.softmax(scores * config.attention_multiplier, where=seen).astype(x.dtype)
    return jnp.einsum("ngts,snd->tngd", attention, cache[1]).reshape(x.shape) @ w["out"], cache


def _rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    half = a.shape[-1]
    angle = positions[:, None, None] * config.rope_theta ** (-np.arange(half) / half)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _norm(config: Config, scale: jax.Array, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.rms_norm_eps)
    return wide.astype(x.dtype) * scale


def _head(config: Config, scale: jax.Array, table: jax.Array, x: jax.Array, last: int) -> jax.Array:
    x = _norm(config, scale, x[-last:])
    logits = jnp.einsum("th,vh->tv", x, table, preferred_element_type=jnp.float32)
    return logits / config.logits_scaling
