"""Granite's decoder on `jax_ep.nn.MoE`, with a KV cache. Only the experts are split over ranks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from granite_config import Config, read_config
from ranks import Ranks

import jax_ep.nn
from jax_ep.models import Checkpoint, load_layer

# A long prompt goes in this many tokens at a time, which bounds the attention's memory.
CHUNK = 512

Weights = dict[str, Any]
Cache = list[jax.Array]  # For each layer, keys and values as [2, length, KV heads, head size].


def load_dense(checkpoint: Checkpoint, config: Config, ranks: Ranks, dtype: str) -> Weights:
    """All but the MoE layers, whole on every rank. Matrices are [outputs, inputs]."""
    h, kv = config.hidden_size, config.num_key_value_heads * config.head_size

    def whole(name: str, *shape: int) -> jax.Array:
        array = checkpoint.tensor(f"{name}.weight", shape, dtype)
        return jax.make_array_from_callback(shape, ranks.whole, lambda _: array)

    embedding = head = whole("model.embed_tokens", config.vocab_size, h)
    if not config.tie_word_embeddings:
        head = whole("lm_head", config.vocab_size, h)
    blocks = [
        {
            "attention_norm": whole(f"{at}.input_layernorm", h),
            "q": whole(f"{at}.self_attn.q_proj", h, h),
            "k": whole(f"{at}.self_attn.k_proj", kv, h),
            "v": whole(f"{at}.self_attn.v_proj", kv, h),
            "out": whole(f"{at}.self_attn.o_proj", h, h),
            "moe_norm": whole(f"{at}.post_attention_layernorm", h),
        }
        for at in (f"model.layers.{i}" for i in checkpoint.moe_layers)
    ]
    return {"embedding": embedding, "blocks": blocks, "norm": whole("model.norm", h), "head": head}


def stacked_logits(config: Config, dense: Weights, moe: jax_ep.nn.MoE, ids: jax.Array) -> jax.Array:
    """Of [batch, length] tokens, with no cache. `moe` and the dense blocks are stacks."""

    @jax.checkpoint
    def block(x: jax.Array, layer: tuple[Weights, jax_ep.nn.MoE]) -> tuple[jax.Array, None]:
        w, moe = layer
        empty = jnp.zeros((2, x.shape[1], config.num_key_value_heads, config.head_size), x.dtype)
        x, _ = jax.vmap(lambda x: _attend(config, w, x, empty, 0))(x)
        return _feed_forward(config, w, moe, x), None

    x = dense["embedding"][ids] * config.embedding_multiplier
    x, _ = jax.lax.scan(block, x, (dense["blocks"], moe))
    return _head(config, dense["norm"], dense["head"], x, x.shape[-2])


class Granite:
    def __init__(self, checkpoint: Checkpoint, ranks: Ranks, dtype: str) -> None:
        self.config = config = read_config(checkpoint)
        self.weights, self.ranks = load_dense(checkpoint, config, ranks, dtype), ranks
        for index, weights in enumerate(self.weights["blocks"]):
            layer = load_layer(checkpoint, index, group=ranks.group, param_dtype=dtype)
            graph, weights["moe"] = nnx.split(layer)
        jit = functools.partial(jax.jit, out_shardings=ranks.whole)
        # All layers share one program, so compiling takes no longer for a deep model.
        self._block = jit(functools.partial(_block, config, graph), donate_argnums=2)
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
    x, cache = _attend(config, w, x, cache, start)
    return _feed_forward(config, w, nnx.merge(moe, w["moe"]), x), cache


def _feed_forward(config: Config, w: Weights, moe: jax_ep.nn.MoE, x: jax.Array) -> jax.Array:
    y, _ = moe(_norm(config, w["moe_norm"], x))
    return x + config.residual_multiplier * y


def _attend(
    config: Config, w: Weights, x: jax.Array, cache: jax.Array, start: jax.Array | int
) -> tuple[jax.Array, jax.Array]:
    positions, normed = start + jnp.arange(len(x)), _norm(config, w["attention_norm"], x)
    q, k, v = ((normed @ w[name].T).reshape(len(x), -1, config.head_size) for name in "qkv")
    q, k = _rotate(config, q, positions), _rotate(config, k, positions)
    cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([k, v]), start, axis=1)
    # Several query heads, g, share each head of the cache, n.
    q = q.reshape(len(x), config.num_key_value_heads, -1, config.head_size)
    scores = jnp.einsum("tngd,snd->ngts", q, cache[0], preferred_element_type=jnp.float32)
    seen = jnp.arange(cache.shape[1]) <= positions[:, None]
    attention = jax.nn.softmax(scores * config.attention_multiplier, where=seen).astype(x.dtype)
    y = jnp.einsum("ngts,snd->tngd", attention, cache[1]).reshape(x.shape) @ w["out"].T
    return x + config.residual_multiplier * y, cache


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
    # Asking for a float32 product would make a CPU widen the whole table for every token.
    logits = _norm(config, scale, x[..., -last:, :]) @ table.T
    return logits.astype(jnp.float32) / config.logits_scaling
