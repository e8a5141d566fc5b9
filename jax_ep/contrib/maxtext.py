"""Runs MaxText's routed experts through `jax_ep.moe`."""

import dataclasses
import functools
import importlib.util
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from jax_ep._common import checks
from jax_ep._experts.feed_forward import FeedForward
from jax_ep._moe import MoEOptions, moe
from jax_ep._runtime.group import Group
from jax_ep.contrib import _maxtext_checks

if importlib.util.find_spec("maxtext") is None:
    raise ModuleNotFoundError(
        "jax_ep.contrib.maxtext expected MaxText, found it not installed. Install maxtext=="
        f"{_maxtext_checks.TESTED}.",
        name="maxtext",
    )

from maxtext.common.common_types import DecoderBlockType
from maxtext.layers import moe as theirs
from maxtext.utils.sharding import remove_incompatible_mesh_axes_from_partition_spec

__all__ = ["install"]

_INIT, _SPARSE_MATMUL = theirs.RoutedMoE.__init__, theirs.RoutedMoE.sparse_matmul
# Gate and up are one array here, so a policy that names either keeps both.
_HIDDEN_NAMES = "mlpwi_0", "moe_mlpwi_0", "moe_mlpwi_1"


def install(options: MoEOptions = MoEOptions(), **group_options: Any) -> None:  # noqa: B008
    """Makes MaxText's `RoutedMoE` layers run on jax-ep. Call it before the model is made.

    The router, its losses, the parameters and the logical rules stay MaxText's, so checkpoints
    serve with and without it. A setting that it cannot follow is refused when a layer is made.

    Args:
      options: as in `moe`. `token_spec` and `weights_first` come from MaxText's configuration.
      **group_options: for the `Group` that is made for each mesh, such as `backend` or `timeout`.
    """
    checks.instance("options", options, MoEOptions, "jax_ep.MoEOptions()")
    if options.token_spec is not None or options.weights_first:
        raise ValueError(
            "expected options without token_spec and weights_first, found one set. Leave them out: "
            "MaxText's logical rules and decoder_block decide them."
        )
    inspect.signature(Group).bind("mesh", "axis", **group_options)
    _maxtext_checks.signature(_SPARSE_MATMUL, _sparse_matmul)
    groups = functools.cache(functools.partial(Group, **group_options))

    @functools.wraps(_INIT)
    def init(layer: Any, *arguments: Any, **keywords: Any) -> None:
        _INIT(layer, *arguments, **keywords)
        _maxtext_checks.settings(layer)
        groups(layer.mesh, layer._expert_parallelism_name)

    def sparse_matmul(layer: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any, Any]:
        _maxtext_checks.settings(layer)
        group = groups(layer.mesh, layer._expert_parallelism_name)
        return _sparse_matmul(layer, *arguments, **keywords, group=group, options=options)

    theirs.RoutedMoE.__init__, theirs.RoutedMoE.sparse_matmul = init, sparse_matmul


def _sparse_matmul(
    self: Any,
    inputs: jax.Array,
    gate_logits: jax.Array,
    pre_bias_logits: jax.Array | None,
    w0_kernel: jax.Array,
    w1_kernel: jax.Array | None,
    wo_kernel: jax.Array,
    w0_bias: Any,
    w1_bias: Any,
    wo_bias: Any,
    input_ids: jax.Array | None = None,
    forced_routed_experts: jax.Array | None = None,
    token_mask: jax.Array | None = None,
    moe_qwag_weight_amax: Any = None,
    fold_expert_scale: bool = False,
    *,
    group: Group,
    options: MoEOptions,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Gives the output, the balance loss and the selection bias's update."""
    # A batch of one, as in prefill, is shared out among the ranks by the layer itself.
    spec = remove_incompatible_mesh_axes_from_partition_spec(
        self._logical_to_mesh_axes(("activation_batch", "activation_norm_length_routed")),
        inputs.shape[:2],
        self.mesh,
        dims=(0, 1),
        allow_remove_axes=True,
    )
    per_token = gate_logits, pre_bias_logits, input_ids, forced_routed_experts, token_mask
    weights, ids = _route(self, spec, per_token, fold_expert_scale)
    if weights_first := self.config.decoder_block == DecoderBlockType.LLAMA4:
        weights = jax.nn.sigmoid(weights.astype(jnp.float32))

    gate, up = jnp.split(w0_kernel, 2, -1) if w1_kernel is None else (w0_kernel, w1_kernel)
    params = {"w_gate": gate, "w_up": up, "w_out": wo_kernel}
    experts, (tensor,) = group._axis, self._logical_to_mesh_axes(("mlp_no_fsdp",))
    first, first_stored = P(experts, None, tensor), self._logical_to_mesh_axes(self.wi_kernel_axes)
    specs = {"w_gate": first, "w_up": first, "w_out": P(experts, tensor, None)}
    stored = {
        "w_gate": first_stored,
        "w_up": first_stored,
        "w_out": self._logical_to_mesh_axes(self.wo_kernel_axes),
    }
    if wo_bias is not None:
        params |= {"b_in": jnp.stack([w0_bias, w1_bias], 1), "b_out": wo_bias}
        specs |= {"b_in": P(experts, None, tensor), "b_out": P(experts)}
    activation = _Activation(
        self.config, self.activation_fn, self.up_activation_fn, self.is_situ_glu
    )
    y, stats = moe(
        inputs.astype(self.dtype),
        ids,
        weights,
        FeedForward(gated=activation, tensor_axis=tensor, hidden_names=_HIDDEN_NAMES),
        jax.tree.map(lambda array: array.astype(self.dtype), params),
        group=group,
        num_experts=self.num_experts,
        options=dataclasses.replace(options, token_spec=spec, weights_first=weights_first),
        param_specs=specs,
        stored_specs=specs | stored,
        zero_tail=False,
    )
    y = checkpoint_name(checkpoint_name(y, "mlpwo"), "moe_mlpwo")
    (columns,) = self._logical_to_mesh_axes(("activation_embed_routed",))
    y = self._maybe_shard_with_pspec(y, P(*spec, columns))
    scores = gate_logits if pre_bias_logits is None else pre_bias_logits
    return y, _balance_loss(self, ids, scores, token_mask), _bias_update(self, stats.load)


def _route(layer: Any, spec: P, per_token: Any, folded: bool) -> tuple[jax.Array, jax.Array]:
    """MaxText's weights and ids, on each device's own tokens: XLA would gather all for top_k."""
    key = layer.rngs.params() if layer.config.use_random_routing else None
    scale = None if folded or layer.per_expert_scale is None else layer.per_expert_scale[...]

    def split(tree: Any, spec: P) -> Any:
        return jax.tree.map(lambda array: layer._maybe_shard_with_pspec(array, spec), tree)

    @jax.shard_map(mesh=layer.mesh, in_specs=(spec, P(), P()), out_specs=spec, check_vma=False)
    def choose(per_token: Any, key: Any, scale: Any) -> tuple[jax.Array, jax.Array]:
        logits, unbiased, input_ids, forced, mask = per_token
        return layer.get_topk(logits, unbiased, key, input_ids, forced, scale, mask, folded)

    return choose(split(per_token, spec), key, split(scale, P()))


def _balance_loss(layer: Any, ids: jax.Array, scores: jax.Array, mask: Any) -> jax.Array | None:
    if layer.config.load_balance_loss_weight <= 0 or layer.is_hash_routing:
        return None
    if theirs.uses_megatron_seq_aux_loss(layer.config):
        return layer.megatron_seq_aux_loss(scores, token_mask=mask)
    shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(layer.dtype)
    return layer.load_balance_loss(ids, shares, token_mask=mask)


def _bias_update(layer: Any, load: jax.Array) -> jax.Array | None:
    if not layer.should_update_load_balance():
        return None
    if layer.config.gradient_accumulation_steps > 1:
        return load  # MaxText sums it over the micro-batches first.
    rate = layer.config.routed_bias_update_rate
    return theirs.load_balance_updates_from_counts(load, layer.num_experts, rate)


@dataclasses.dataclass(frozen=True)
class _Activation:
    """What MaxText's activation reads of its layer. Unlike the layer, it holds no arrays."""

    config: Any
    # These follow from the configuration, but each layer has function objects of its own.
    activation_fn: Any = dataclasses.field(compare=False)
    up_activation_fn: Any = dataclasses.field(compare=False)
    is_situ_glu: bool
    dtype: Any = jnp.float32

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return theirs.RoutedMoE.apply_ffn_activation(self, gate, up)
