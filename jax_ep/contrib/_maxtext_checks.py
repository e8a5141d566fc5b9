"""What the MaxText adapter cannot follow."""

import inspect
from collections.abc import Callable
from typing import Any

TESTED = "0.2.7"

# Each of these settings must be off, for the reason given.
_UNSUPPORTED = {
    "it has no quantised matmul": (
        "quantization",
        "use_qwix_quantization",
        "fp8_moe",
        "fp8_moe_fake_quant",
    ),
    "it needs the experts on a first axis of their own, split over the expert axis": (
        "shard_exp_on_fsdp",
        "use_2d_fsdp_sharding",
        "moe_flat_fsdp_weights",
    ),
    "that is another way to exchange tokens or run the experts": (
        "use_ring_of_experts",
        "te_moe_block",
        "use_batch_split_schedule",
        "moe_use_fused_gmm3d",
        "expert_replicas_per_device",
    ),
    "MoEOptions(fp8=...) quantises its exchanges": (
        "moe_quantize_dispatch_fwd_method",
        "moe_quantize_dispatch_bwd_method",
        "moe_quantize_combine_fwd_method",
        "moe_quantize_combine_bwd_method",
    ),
    "it does not report that figure": (
        "moe_log_max_load_ratio",
        "log_required_ragged_buffer_factor",
    ),
    "it does not run in MaxText's pipelines": ("using_pipeline_parallelism",),
}


def settings(layer: Any) -> None:
    config = layer.config

    def refuse(name: str, wanted: str, reason: str) -> None:
        raise ValueError(
            f"jax-ep expected MaxText's {name} to be {wanted}, found {getattr(config, name)!r}: "
            f"{reason}. Change that setting, or leave out jax_ep.contrib.maxtext.install()."
        )

    for reason, names in _UNSUPPORTED.items():
        for name in names:
            if getattr(config, name):
                refuse(name, "off", reason)
    if not config.sparse_matmul:
        refuse("sparse_matmul", "True", "that is the path that it replaces")
    if config.attention.startswith("vllm"):
        refuse("attention", "none of vLLM's", "those bring their own MoE kernel")
    if config.ragged_buffer_factor > 0:
        refuse("ragged_buffer_factor", "-1", "MoEOptions(capacity_factor=...) sizes its rows")


def signature(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    found, own = (inspect.signature(f).parameters for f in (original, replacement))
    expected = [name for name, given in own.items() if given.kind != given.KEYWORD_ONLY]
    if list(found) != expected:
        raise RuntimeError(
            f"expected MaxText's RoutedMoE.sparse_matmul to take {expected}, found {list(found)}. "
            f"Install maxtext=={TESTED}, which this adapter is tested with."
        )
