"""What transformers makes of each family, in a process of its own to keep PyTorch apart.

python tests/support/families_reference.py FOLDER        for each model in FOLDER, records in its
                                                         block.npz what layer 1's MoE block gives
python tests/support/families_reference.py FOLDER --new  first writes the tiny random models
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

LAYER, TOKENS = 1, 24
HIDDEN, WIDTH, EXPERTS = 16, 6, 8

SMALL = {
    **{"vocab_size": 4, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0},
    **{"hidden_size": HIDDEN, "num_hidden_layers": 2, "intermediate_size": WIDTH},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 3},
}
LOCAL = {"num_local_experts": EXPERTS, "head_dim": 2}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 4, "head_dim": 4}
SHARED = {"shared_expert_intermediate_size": 10}
HYBRID = {"layer_types": ["full_attention"] * 2}
ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 4, "routed_scaling_factor": 1.7}
GROUPS = {"n_group": 2, "topk_group": 1}
DEEPSEEK = {"first_k_dense_replace": 1, "n_shared_experts": 2, "kv_lora_rank": 2, "q_lora_rank": 2}
DEEPSEEK |= {"v_head_dim": 2, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2}
MODELS = {
    "mixtral": LOCAL,
    "minimax_m2": LOCAL,
    "olmoe": {"num_experts": EXPERTS, "hidden_act": "gelu"},
    "qwen2_moe": QWEN | SHARED | {"decoder_sparse_step": 2},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_next": QWEN | SHARED | HYBRID | {"mlp_only_layers": [0]},
    "qwen3_5_moe_text": QWEN | SHARED | HYBRID,
    "granitemoe": {"num_local_experts": EXPERTS},
    "granitemoehybrid": HYBRID
    | {"num_local_experts": EXPERTS, "shared_intermediate_size": 10, "mamba_n_heads": 2},
    "gpt_oss": LOCAL | {"swiglu_limit": 0.8},
    "llama4_text": LOCAL | {"intermediate_size_mlp": 2, "interleave_moe_layer_step": 2},
    "deepseek_v2": ROUTED | GROUPS | DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": ROUTED | GROUPS | DEEPSEEK,
    "deepseek_v4": ROUTED
    | {"intermediate_size": 4, "swiglu_limit": 0.8, "mlp_layer_types": ["hash_moe", "moe"]}
    | {"layer_types": ["sliding_attention"] * 2, "num_key_value_heads": 1, "head_dim": 4}
    | {"q_lora_rank": 2, "o_groups": 1, "o_lora_rank": 2, "hc_mult": 1}
    | {"partial_rotary_factor": 0.5},
    "glm4_moe": ROUTED | {"head_dim": 4, "norm_topk_prob": False},
    "nemotron_h": ROUTED
    | {"hybrid_override_pattern": "*E", "head_dim": 2, "moe_latent_size": 12}
    | {"moe_shared_expert_intermediate_size": 10},
    "ernie4_5_moe": {"moe_num_experts": EXPERTS, "moe_intermediate_size": 4, "moe_k": 3},
}


def write(model_type, folder):
    config = transformers.AutoConfig.for_model(model_type, **SMALL | MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("correction_bias"):
            tensor.data = 0.1 * torch.randn(tensor.shape)
        elif tensor.is_floating_point():
            tensor.data.normal_(0, 0.3)
    # Qwen3.5 is published with its experts stacked.
    model.save_pretrained(folder, save_original_format=model_type != "qwen3_5_moe_text")
    (folder / "generation_config.json").unlink()


@torch.no_grad()
def record(folder):
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(faults.values()), (folder, faults)
    layer = next(m for name, m in model.named_modules() if name.endswith(f"layers.{LAYER}"))
    x = np.random.default_rng(0).normal(size=(TOKENS, HIDDEN)).astype(np.float32)
    y = 0
    for name in ("mlp", "block_sparse_moe", "shared_mlp", "feed_forward", "mixer"):
        if hasattr(layer, name):
            part = getattr(layer, name)(torch.tensor(x[None]))
            y += (part[0] if isinstance(part, tuple) else part).numpy().reshape(x.shape)
    np.savez(folder / "block.npz", x=x, y=y)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    transformers.logging.disable_progress_bar()
    if sys.argv[2:] == ["--new"]:
        torch.manual_seed(0)
        for model_type in MODELS:
            write(model_type, root / model_type)
    for folder in sorted(root.iterdir()):
        record(folder)
