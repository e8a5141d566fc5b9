"""One record for each family of published models, and the sizes of their best-known members."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_ep.models._architecture import Architecture, ClampedSwiGLU, squared_relu


@dataclasses.dataclass(frozen=True)
class Network:
    """The tensors of a two-layer network. Experts are stacked, unless `{}` numbers them."""

    inputs: tuple[str, ...]  # Gate and up, or one tensor that holds both.
    output: str
    transposed: bool = False  # [in, out], where PyTorch's usual order is [out, in].
    interleaved: bool = False  # Gate and up alternate, instead of being halves.


def _linear(module: str, *parts: str) -> Network:
    *inputs, output = (f"{module}.{p}.weight" for p in parts or _PROJECTIONS)
    return Network(tuple(inputs), output)


def _fused(module: str, **layout: bool) -> Network:
    return Network((f"{module}.gate_up_proj",), f"{module}.down_proj", **layout)


_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_NUMBERED = "w1", "w3", "w2"
_GRANITE = "input_linear", "output_linear"


@dataclasses.dataclass(frozen=True)
class Family:
    """What a `model_type` means. Tensors' names follow a prefix and the layer's index."""

    default: Architecture  # What transformers builds from an empty config.json.
    layers: Mapping[str, Any]  # The keys that say which layers are MoE, with their defaults.
    reads: str  # The keys that it takes, beyond H, E and K. Any other must agree with `default`.
    ignores: str = ""  # Keys that mean something else here.
    prefixes: tuple[str, ...] = ("model.layers",)
    router: str = "mlp.gate"
    selection_bias: str = "mlp.gate.e_score_correction_bias"
    bias_is_row: bool = False
    experts: tuple[Network, ...] = (_linear("mlp.experts.{}"), _fused("mlp.experts"))
    shared: Network = _linear("mlp.shared_experts")  # noqa: RUF009 (it is frozen)
    published: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


_W123: dict[str, Any] = {
    "router": "block_sparse_moe.gate",
    "selection_bias": "block_sparse_moe.e_score_correction_bias",
    "experts": (_linear("block_sparse_moe.experts.{}", *_NUMBERED),),
}
_GRANITE_NAMES: dict[str, Any] = {
    "router": "block_sparse_moe.router.layer",
    "experts": (_linear("block_sparse_moe", *_GRANITE),),
    "shared": _linear("shared_mlp", *_GRANITE),
}
_QWEN_LAYERS = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_QWEN_SHARED = _linear("mlp.shared_expert")
_BIASED_SIGMOID: dict[str, Any] = {"score": "sigmoid", "selection_bias": True}
_GROUPED = "moe_intermediate_size routed_scaling_factor n_group topk_group"

FAMILIES = {
    "mixtral": Family(
        Architecture(4096, 14336, 8, 2),
        {"num_hidden_layers": 32},
        "intermediate_size hidden_act",
        published={"mixtral": {}},
        **_W123,
    ),
    "minimax_m2": Family(
        Architecture(3072, 1536, 256, 8, **_BIASED_SIGMOID),
        {"num_hidden_layers": 62},
        "intermediate_size hidden_act",
        **_W123,
    ),
    "olmoe": Family(
        Architecture(2048, 2048, 64, 8, normalize=False),
        {"num_hidden_layers": 16},
        "intermediate_size hidden_act norm_topk_prob",
        published={"olmoe": {"intermediate": 1024}},
    ),
    "qwen2_moe": Family(
        Architecture(
            2048, 1408, 60, 4, normalize=False, shared_intermediate=5632, shared_gate=True
        ),
        {"num_hidden_layers": 24, **_QWEN_LAYERS},
        "moe_intermediate_size hidden_act norm_topk_prob shared_expert_intermediate_size",
        shared=_QWEN_SHARED,
    ),
    "qwen3_moe": Family(
        Architecture(2048, 768, 128, 8, normalize=False),
        {"num_hidden_layers": 24, **_QWEN_LAYERS},
        "moe_intermediate_size hidden_act norm_topk_prob",
        published={
            "qwen3": {"hidden": 4096, "intermediate": 1536, "normalize": True},
            "qwen3-30b": {"normalize": True},
        },
    ),
    "qwen3_next": Family(
        Architecture(2048, 512, 512, 10, shared_intermediate=512, shared_gate=True),
        {"num_hidden_layers": 48, **_QWEN_LAYERS},
        "moe_intermediate_size hidden_act norm_topk_prob shared_expert_intermediate_size",
        shared=_QWEN_SHARED,
        published={"qwen3-next": {}},
    ),
    "qwen3_5_moe": Family(
        Architecture(2048, 512, 256, 8, shared_intermediate=512, shared_gate=True),
        {"num_hidden_layers": 40},
        "moe_intermediate_size hidden_act shared_expert_intermediate_size",
        prefixes=("model.language_model.layers", "model.layers"),
        shared=_QWEN_SHARED,
    ),
    "granitemoe": Family(
        Architecture(4096, 11008, 8, 2),
        {"num_hidden_layers": 32},
        "intermediate_size hidden_act",
        published={"granite": {"hidden": 1024, "intermediate": 512, "num_experts": 32, "top_k": 8}},
        **_GRANITE_NAMES,
    ),
    "granitemoehybrid": Family(
        Architecture(4096, 11008, 8, 2, shared_intermediate=1024),
        {"num_hidden_layers": 32},
        "intermediate_size hidden_act shared_intermediate_size",
        **_GRANITE_NAMES,
    ),
    "gpt_oss": Family(
        Architecture(2880, 2880, 128, 4, gated=ClampedSwiGLU(7.0, 1.702, 1.0), use_bias=True),
        {"num_hidden_layers": 36},
        "intermediate_size swiglu_limit swiglu_alpha",
        router="mlp.router",
        experts=(_fused("mlp.experts", transposed=True, interleaved=True),),
        published={"gpt-oss": {}},
    ),
    "llama4": Family(
        Architecture(
            5120, 8192, 16, 1, "sigmoid", False, shared_intermediate=8192, weights_first=True
        ),
        {"num_hidden_layers": 48, "moe_layers": None, "interleave_moe_layer_step": 1},
        "intermediate_size hidden_act",
        prefixes=("language_model.model.layers", "model.layers"),
        router="feed_forward.router",
        experts=(_fused("feed_forward.experts", transposed=True),),
        shared=_linear("feed_forward.shared_expert"),
        published={"llama4": {}},
    ),
    "deepseek_v2": Family(  # K has no default.
        Architecture(
            4096, 1407, 64, 0, normalize=False, group_score="max", shared_intermediate=2814
        ),
        {"num_hidden_layers": 32, "first_k_dense_replace": 0},
        f"{_GROUPED} hidden_act n_shared_experts topk_method",
    ),
    "deepseek_v3": Family(
        Architecture(
            *(7168, 2048, 256, 8),
            scale=2.5,
            groups=8,
            top_groups=4,
            shared_intermediate=2048,
            **_BIASED_SIGMOID,
        ),
        {"num_hidden_layers": 61, "first_k_dense_replace": 3},
        f"{_GROUPED} hidden_act n_shared_experts norm_topk_prob",
        published={
            "deepseek-v3": {},
            "kimi-k2": {"num_experts": 384, "scale": 2.827, "groups": 1, "top_groups": 1},
        },
    ),
    "deepseek_v4": Family(
        Architecture(
            *(4096, 2048, 256, 6),
            score="sqrt_softplus",
            scale=1.5,
            gated=ClampedSwiGLU(10.0),
            selection_bias=True,
            shared_intermediate=2048,
        ),
        {"num_hidden_layers": 43, "mlp_layer_types": None, "num_hash_layers": 3},
        "moe_intermediate_size routed_scaling_factor scoring_func swiglu_limit",
        prefixes=("layers", "model.layers"),
        router="ffn.gate",
        selection_bias="ffn.gate.bias",
        experts=(_linear("ffn.experts.{}", *_NUMBERED),),
        shared=_linear("ffn.shared_experts", *_NUMBERED),
    ),
    "glm4_moe": Family(
        Architecture(4096, 1408, 128, 8, shared_intermediate=1408, **_BIASED_SIGMOID),
        {"num_hidden_layers": 46, "first_k_dense_replace": 1},
        f"{_GROUPED} hidden_act n_shared_experts norm_topk_prob",
    ),
    "nemotron_h": Family(
        Architecture(
            *(4096, 7688, 8, 2),
            activation=squared_relu,
            gated=False,
            shared_intermediate=7688,
            **_BIASED_SIGMOID,
        ),
        {"layers_block_type": None, "hybrid_override_pattern": "ME*-"},
        f"{_GROUPED} mlp_hidden_act norm_topk_prob moe_shared_expert_intermediate_size "
        "moe_latent_size",
        ignores="hidden_act use_bias",
        prefixes=("backbone.layers", "model.layers"),
        router="mixer.gate",
        selection_bias="mixer.gate.e_score_correction_bias",
        experts=(_linear("mixer.experts.{}", "up_proj", "down_proj"),),
        shared=_linear("mixer.shared_experts", "up_proj", "down_proj"),
        published={
            "nemotron3": {"intermediate": 2688, "num_experts": 512, "top_k": 22, "scale": 5.0}
            | {"shared_intermediate": 5376, "latent": 1024}
        },
    ),
    "ernie4_5_moe": Family(
        Architecture(2560, 1536, 64, 6, selection_bias=True, shared_intermediate=3072),
        {"num_hidden_layers": 28, "moe_layer_interval": 1}
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1},
        "moe_intermediate_size hidden_act moe_num_shared_experts",
        selection_bias="mlp.moe_statics.e_score_correction_bias",
        bias_is_row=True,
    ),
}
FAMILIES |= {
    "kimi_k2": FAMILIES["deepseek_v3"],
    "llama4_text": FAMILIES["llama4"],
    "qwen3_5_moe_text": FAMILIES["qwen3_5_moe"],
}

# Why `nn.MoE` cannot be these.
REFUSED = {
    "gemma4": "its router and its experts take different inputs",
    "gemma4_text": "its router and its experts take different inputs",
    "longcat_flash": "some of its experts are the identity",
    "phimoe": "it routes with SparseMixer",
}

MODELS = {
    name: dataclasses.replace(family.default, **sizes)
    for family in FAMILIES.values()
    for name, sizes in family.published.items()
}
