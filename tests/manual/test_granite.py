"""The Granite example against transformers, on a tiny random model.

`JAX_EP_TEST_GRANITE=1` adds the pretrained model, which needs 2.7 GB of disk and 8 GB of memory.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.support import examples

granite, files, weights, decoder, ranks = map(
    examples.module, ["granite", "granite_files", "granite_weights", "granite_model", "ranks"]
)

TINY = examples.ROOT / "tests" / "data" / "granite_tiny"
with np.load(TINY.with_suffix(".npz")) as stored:
    RECORDED = dict(stored)
PROMPT = f"--prompt={RECORDED['prompt']}"


def from_transformers(model, tmp_path):
    script, out = examples.ROOT / "tests" / "granite_reference.py", tmp_path / "reference.npz"
    subprocess.run([sys.executable, script, model, out], check=True, timeout=1000)
    with np.load(out) as stored:
        return dict(stored)


def load(folder, count=8, dtype="float32", local=False):
    config, place = files.read_config(folder), ranks.make_ranks(count, local=local)
    return decoder.Granite(config, weights.load(folder, config, place, dtype), place)


def all_logits(model, reference):
    ids = [*reference["prompt_ids"], *reference["new_ids"]]
    with jax.default_matmul_precision("float32"):
        return model.logits(ids, model.new_cache(len(ids)), 0, last=len(ids))


def largest_error(found, reference):
    return np.abs(found - reference["logits"][: len(found)]).max()


@pytest.fixture(scope="module")
def tiny_logits():
    return all_logits(load(TINY, count=None), RECORDED)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_logits_match_the_recording(tiny_logits):
    assert largest_error(tiny_logits, RECORDED) < 1e-3


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the reference extra")
def test_logits_and_text_match_transformers(tiny_logits, tmp_path):
    reference = from_transformers(TINY, tmp_path)
    assert largest_error(tiny_logits, reference) < 1e-3
    assert reference["text"] == RECORDED["text"]


@pytest.mark.skipif(os.environ.get("JAX_EP_TEST_GRANITE") != "1", reason="JAX_EP_TEST_GRANITE=1")
@pytest.mark.timeout(3600)
def test_pretrained_model_matches_transformers(tmp_path, capsys):
    reference = from_transformers(files.DEFAULT_MODEL, tmp_path)
    granite.main([PROMPT, "--max_new_tokens=24", "--dtype=float32", "--ranks=8"])
    assert capsys.readouterr().out == f"{reference['text']}\n"
    jax.clear_caches()
    model = load(files.locate(files.DEFAULT_MODEL, "config.json"))
    error = largest_error(all_logits(model, reference), reference)
    with capsys.disabled():
        print(f"\nlargest error {error:.1e}, text {str(reference['text'])!r}")
    assert error < 1e-3


def test_only_the_continuation_goes_to_stdout():
    out, err = examples.run(
        "granite.py", f"--model={TINY}", PROMPT, "--max_new_tokens=24", "--ranks=3"
    )
    assert out == f"{RECORDED['text']}\n"
    assert "3 ranks on 3 cpu devices" in err and "24 new tokens" in err


def test_split_files_own_head_chunks_and_end_of_text_on_one_device(folder, monkeypatch):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "a")
    head, (*before, last) = tensors["model.embed_tokens.weight"].copy(), RECORDED["new_ids"][:4]
    head[[0, last]] = head[[last, 0]]  # The end of the text now comes in that token's place.
    safetensors.numpy.save_file({"lm_head.weight": head}, folder / "b")
    index = {"weight_map": dict.fromkeys(tensors, "a") | {"lm_head.weight": "b"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    edit(folder / "config.json", tie_word_embeddings=False, rope_parameters=None, rope_theta=500)
    monkeypatch.setattr(decoder, "CHUNK", 15)
    with jax.default_matmul_precision("float32"):
        found = list(load(folder, local=True).generate(RECORDED["prompt_ids"], 24))
    assert found == before


def test_bfloat16_is_close():
    found = all_logits(load(TINY, dtype="bfloat16", local=True), RECORDED)
    # The median, since rounding may tip a router's choice.
    assert 1e-3 < np.median(np.abs(found - RECORDED["logits"])) < 0.15


def test_characters_split_over_tokens_come_out_whole(capsys):
    tokenizer = files.read_tokenizer(TINY)
    granite.write(map(int, tokenizer.encode("né 漢字🙂").ids), tokenizer)
    assert capsys.readouterr().out == "né 漢字🙂\n"


def failure(capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        granite.main(flags)
    out, err = capsys.readouterr()
    assert stop.value.code and not out
    return f"{err}{stop.value.code}"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--prompt=", "--prompt is empty"),
        ("--prompt=a\udcff", "not valid text at character 1"),
        ("--max_new_tokens=0", "--max_new_tokens must be 1 or more"),
        ("--max_new_tokens=200", "at most 128 tokens in all"),
        ("--ranks=-1", "--ranks must be 1 or more"),
        ("--ranks=13", "at most the model's 12 experts"),
        ("--dtype=int8", "invalid choice"),
        ("--model=./missing", "there is no folder './missing'"),
        ("--model=", "there is no folder ''"),
        (f"--model={TINY.parent}", "config.json: No such file"),
    ],
)
def test_bad_flags(capsys, flag, message):
    assert message in failure(capsys, f"--model={TINY}", flag)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "expected model_type 'granitemoe', found 'llama'"),
        ({"attention_bias": True}, "expected attention_bias False"),
        ({"rope_scaling": {"type": "yarn"}}, "found 'yarn' scaling"),
        ({"hidden_size": None}, "hidden_size to be a positive number, found None"),
        ({"num_local_experts": 16}, "of shape (16, 24), as config.json implies, found (12, 24)"),
        ({"num_hidden_layers": 3}, "found no such tensor"),
        ({"vocab_size": 100}, "below the model's 100"),
    ],
)
def test_wrong_model(folder, capsys, change, message):
    edit(folder / "config.json", **change)
    assert message in failure(capsys, f"--model={folder}")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_cut_off_or_missing_file(folder, capsys, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert f"Cannot read {folder / name}" in failure(capsys, f"--model={folder}")
    (folder / name).unlink()
    assert f"Cannot read {folder / name}" in failure(capsys, f"--model={folder}")


def test_name_that_the_hub_refuses(capsys, monkeypatch):
    def refuse(*args, **options):
        raise OSError("404 Not Found\nmore")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    assert "the hub did not serve it (404 Not Found)" in failure(capsys, "--model=no/such")
