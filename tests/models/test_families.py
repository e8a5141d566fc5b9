import json
import re
import subprocess
import sys

import pytest

from jax_ep.bench import checkpoint
from jax_ep.models import Architecture
from jax_ep.models.families import FAMILIES, MODELS
from tests.support import manual


def test_published_sizes():
    found = {n: (m.width, m.intermediate, m.num_experts, m.router.top_k) for n, m in MODELS.items()}
    assert found["qwen3-30b"] == (2048, 768, 128, 8)
    assert found["kimi-k2"] == (7168, 2048, 384, 8)
    assert found["nemotron3"] == (1024, 2688, 512, 22)


def test_importing_needs_no_optional_package():
    optional = {"flax", "safetensors", "huggingface_hub", "tqdm"}
    code = f"import sys, jax_ep.models.families; assert not {optional} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


def test_the_manual_lists_every_family():
    section = (
        manual.text("docs/guide/models.md").partition("`model_type` |")[2].partition("\n\n")[0]
    )
    assert set(re.findall(r"`(\w+)`", section)) - {"shared_mlp"} == set(FAMILIES)


def test_the_benchmark_reports_a_checkpoints_size(monkeypatch, capsys):
    monkeypatch.setitem(MODELS, "qwen3-30b", Architecture(256, 64, 4, 2))
    checkpoint.main(["--ranks=2", "--json"])
    record = json.loads(capsys.readouterr().out)
    assert record["bytes"] == pytest.approx(2 * 4 * 3 * 256 * 64 * 2, rel=0.02)
