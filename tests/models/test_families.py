import subprocess
import sys

from jax_ep.models.families import MODELS


def test_published_sizes():
    found = {n: (m.width, m.intermediate, m.num_experts, m.router.top_k) for n, m in MODELS.items()}
    assert found["qwen3-30b"] == (2048, 768, 128, 8)
    assert found["kimi-k2"] == (7168, 2048, 384, 8)
    assert found["nemotron3"] == (1024, 2688, 512, 22)


def test_importing_needs_no_optional_package():
    optional = {"flax", "safetensors", "huggingface_hub", "tqdm"}
    code = f"import sys, jax_ep.models.families; assert not {optional} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)
