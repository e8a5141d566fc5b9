"""From a router's logits to expert ids, weights and auxiliary losses."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ep._common import axes, checks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """A `Router`'s result. The losses are means over the tokens that are not masked.

    Attributes:
      expert_ids: int32[..., K], best first; -1 for a masked token.
      weights: float32[..., K]; 0 for a masked token.
      balance_loss: E times the sum over experts of (share of slots) x (mean share of scores).
        It is 1 when either is uniform.
      z_loss: the mean squared logsumexp of the logits.
    """

    expert_ids: jax.Array
    weights: jax.Array
    balance_loss: jax.Array
    z_loss: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Router:
    """Chooses each token's experts from its logits, in float32. It holds no parameters.

    Attributes:
      top_k: K, the experts per token. Ties go to the lower id.
      score: "softmax" over all experts, or "sigmoid".
      normalize: whether the K chosen scores are divided by their sum. With "softmax", that is a
        softmax taken after top-k.
      scale: multiplies the weights.
      groups: splits the experts into this many runs of consecutive ids.
      top_groups: a token chooses only within this many groups: those with the largest sum of
        their two best scores.
    """

    top_k: int
    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def __post_init__(self) -> None:
        checks.integer("top_k", self.top_k, 1)
        checks.choice("score", self.score, ("softmax", "sigmoid"))
        checks.flag("normalize", self.normalize)
        checks.positive("scale", self.scale)
        checks.integer("top_groups", self.top_groups, 1, checks.integer("groups", self.groups, 1))

    def __call__(
        self,
        logits: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        axis_name: Any = (),
    ) -> Routing:
        """Routes tokens.

        Args:
          logits: [..., E] floats.
          bias: [E], added to the scores to choose experts but not to weigh them. No gradient.
          mask: bool[...], False for padding, whose logits may be NaN.
          axis_name: inside `shard_map` or `vmap`, the axes that the losses are averaged over.
        """
        logits = _checked_logits(logits)
        experts = logits.shape[-1]
        self._check_experts(experts)
        real = token_mask(mask, logits)[..., None]
        logits = jnp.where(real, logits, 0)
        softmax = self.score == "softmax"
        # Logarithms, so that normalising scores that have all underflowed does not give 0 / 0.
        log_scores = jax.nn.log_softmax(logits) if softmax else jax.nn.log_sigmoid(logits)
        ids = jnp.where(real, self._choose(jax.lax.stop_gradient(logits), bias), -1)
        # A masked sum, because the gradient of a gather is a scatter.
        chosen = jnp.where(_one_hot(ids, experts), log_scores[..., None, :], 0).sum(-1)
        weights = jax.nn.softmax(chosen) if self.normalize else jnp.exp(chosen)

        def total(values: jax.Array) -> jax.Array:
            return jnp.where(real, values, 0).sum(range(logits.ndim - 1), dtype=jnp.float32)

        sums = (
            total(real)[0],
            count_slots(ids, experts).astype(jnp.float32),
            total(jax.nn.softmax(log_scores)),
            total(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2)[0],
        )
        tokens, load, shares, squares = axes.total(sums, axis_name)
        tokens = jnp.maximum(tokens, 1)
        balance = experts * (load / (tokens * self.top_k) * (shares / tokens)).sum()
        return Routing(ids, jnp.where(real, self.scale * weights, 0), balance, squares / tokens)

    @staticmethod
    def update_bias(bias: ArrayLike, load: ArrayLike, rate: ArrayLike = 1e-3) -> jax.Array:
        """Raises by `rate` the bias of experts below the mean load, and lowers those above it."""
        bias, load = jnp.asarray(bias), jnp.asarray(load, jnp.float32)
        if load.shape != bias.shape:
            raise ValueError(
                f"expected load of the bias's shape {bias.shape}, found {load.shape}. "
                "Pass this layer's stats.load, summed over the step's micro-batches."
            )
        return bias + rate * jnp.sign(load.mean(-1, keepdims=True) - load)

    def _check_experts(self, experts: int) -> None:
        if experts % self.groups:
            raise ValueError(
                f"expected groups to divide the {experts} experts, found {self.groups}. "
                "Use groups of equal size."
            )
        most = experts // self.groups * self.top_groups
        if self.top_k > most:
            raise ValueError(
                f"expected top_k up to the {most} experts that a token can choose from, found "
                f"{self.top_k}. Lower top_k, or allow more experts or groups."
            )

    def _choose(self, logits: jax.Array, bias: ArrayLike | None) -> jax.Array:
        if bias is None and self.groups == 1:
            # The scores have the same order, but tie where they saturate.
            return _top_k(logits, self.top_k)[1]
        scores = jax.nn.softmax(logits) if self.score == "softmax" else jax.nn.sigmoid(logits)
        if bias is not None:
            if jnp.shape(bias) != logits.shape[-1:]:
                raise ValueError(
                    f"expected bias of shape {logits.shape[-1:]}, found {jnp.shape(bias)}. "
                    "Pass one value per expert."
                )
            scores += jax.lax.stop_gradient(jnp.asarray(bias, jnp.float32))
        if self.groups > 1:
            size = scores.shape[-1] // self.groups
            grouped = scores.reshape(*scores.shape[:-1], self.groups, size)
            best = _top_k(_top_k(grouped, min(2, size))[0].sum(-1), self.top_groups)[1]
            allowed = _one_hot(best, self.groups).any(-2)
            scores = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return _top_k(scores, self.top_k)[1]


def count_slots(ids: jax.Array, num_experts: int) -> jax.Array:
    """int32[E]. A fused reduction: a scatter's atomics would all contend for E counters."""
    return _one_hot(ids, num_experts).sum(range(ids.ndim), dtype=jnp.int32)


def token_mask(mask: ArrayLike | None, tokens: jax.Array) -> jax.Array:
    """Checks a padding mask for [..., N] tokens, or makes the one that keeps them all."""
    if mask is None:
        return jnp.ones(tokens.shape[:-1], bool)
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"expected a bool mask, found {mask.dtype}. Pass mask != 0.")
    if mask.shape != tokens.shape[:-1]:
        raise ValueError(
            f"expected a mask of shape {tokens.shape[:-1]}, found {mask.shape}. "
            "Pass one value per token, True for those that are real."
        )
    return mask


def _checked_logits(logits: ArrayLike) -> jax.Array:
    logits = jnp.asarray(logits)
    if not jnp.issubdtype(logits.dtype, jnp.floating) or logits.ndim == 0:
        raise TypeError(
            f"expected float logits of shape [..., E], found {logits.dtype}{list(logits.shape)}. "
            "Pass the tokens times the router's matrix."
        )
    return logits.astype(jnp.float32)


def _one_hot(ids: jax.Array, count: int) -> jax.Array:
    return ids[..., None] == jnp.arange(count, dtype=ids.dtype)


def _top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    # Sorting puts -0.0 below 0.0.
    values = jnp.where(values == 0, 0, values)
    mesh = jax.sharding.get_abstract_mesh()
    if jax.device_count() == 1 or (mesh.manual_axes and mesh.are_all_axes_manual):
        return jax.lax.top_k(values, k)

    # On an array that may be split, XLA would gather every device's tokens for top_k.
    def take_best(left: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        index = left.argmax(-1).astype(jnp.int32)
        return jnp.where(_one_hot(index, left.shape[-1]), -jnp.inf, left), (left.max(-1), index)

    _, (best, ids) = jax.lax.scan(take_best, values.clip(jnp.finfo(values.dtype).min), length=k)
    return jnp.moveaxis(best, 0, -1), jnp.moveaxis(ids, 0, -1)
