"""The training example. Each run compiles the model, so each is made to show several things."""

import json
import re
import shutil
import sys

import jax
import numpy as np
import pytest
from absl import app, flags
from absl.testing import flagsaver

from tests.support import examples

train_moe, byte_text, checkpoints, moe_model, ranks, trainer = map(
    examples.module, ["train_moe", "byte_text", "checkpoints", "moe_model", "ranks", "trainer"]
)


STEPS = 8
SHORTEST_TEXT = 650
SHORT = f"--steps={STEPS}", "--batch=8", "--metrics=out.json"
SAVING = "--checkpoint=saves", f"--checkpoint_every={STEPS // 2}"


def as_user(*arguments, cwd, processes=None):
    out, err = examples.run("train_moe.py", *SHORT, *arguments, cwd=cwd, processes=processes)
    return out, err, json.loads((cwd / "out.json").read_text())


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Runs the example in this process, which saves its imports."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with flagsaver.flagsaver():
            train_moe.main(flags.FLAGS(["train_moe.py", *SHORT, *arguments]))
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    return *as_user(*SAVING, cwd=folder), folder / "saves"


@pytest.fixture
def saves(default_run, tmp_path):
    return shutil.copytree(default_run[3], tmp_path / "saves")


@pytest.fixture
def interrupted(saves):
    """The folder as a run leaves it that is killed during its last save."""
    cut_off = (saves / f"step_{STEPS}").rename(saves / f"step_{STEPS}.orbax-checkpoint-tmp")
    shutil.rmtree(cut_off / "progress")
    (cut_off / "commit_success.txt").unlink(missing_ok=True)
    return saves


def assert_same_but_for_rounding(found, expected, start):
    for name in ("loss", "balance_loss"):
        np.testing.assert_allclose(found[name][: start + 3], expected[name][: start + 3], rtol=1e-4)
        # Once rounding tips a near tie in the router, the runs drift apart.
        np.testing.assert_allclose(found[name], expected[name], rtol=3e-2)


def test_default_run(default_run):
    out, err, metrics, saves = default_run
    assert "8 ranks on 8 cpu devices, xla backend" in out
    assert f"mean loss of the last {STEPS} steps {np.mean(metrics['loss']):.4f}" in out
    assert f"{STEPS}/{STEPS}" in err
    assert (metrics["backend"], metrics["ranks"], len(metrics["loss"])) == ("xla", 8, STEPS)
    assert metrics["loss"][0] > 5
    # A loss near zero this early would mean that attention sees the target.
    assert 1.5 < metrics["held_out_loss"] < 4
    assert np.shape(metrics["expert_load"]) == (2, 24)
    assert {path.name for path in saves.iterdir()} == {f"step_{STEPS // 2}", f"step_{STEPS}"}


@pytest.mark.once
def test_interrupted_run_goes_on_with_the_same_bits(default_run, interrupted, here, capsys):
    (interrupted / "notes").mkdir()
    assert here(*SAVING) == default_run[2]
    assert f"resuming after step {STEPS // 2}" in capsys.readouterr().out
    names = {path.name for path in interrupted.iterdir()}
    assert names == {"notes", f"step_{STEPS // 2}", f"step_{STEPS}"}


@pytest.mark.once
def test_two_processes_resume_rebalance_and_save(default_run, interrupted, here, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JAX_LOG_COMPILES", "1")
        options = {"cwd": interrupted.parent, "processes": 2}
        out, err, metrics = as_user(*SAVING, "--rebalance_every=3", **options)
    assert metrics["ranks"] == 2 and out.count("held-out loss") == 1
    assert (out + err).count("Compiling jit(train_step)") == 2
    assert_same_but_for_rounding(metrics, default_run[2], STEPS // 2)

    # Nothing is left to train, so this evaluates their save: on 8 ranks, in order, with FP8.
    again = here(*SAVING, "--fp8")
    assert again["loss"] == metrics["loss"] and again["fp8"]
    assert 1e-6 < abs(again["held_out_loss"] - metrics["held_out_loss"]) < 5e-3


@pytest.mark.once
def test_four_ranks_on_one_device_rebalance_in_low_precision(default_run, here, tmp_path, capsys):
    low = "--dtype=bfloat16", "--fp8_matmul", "--steps=4"
    metrics = here("--local", "--ranks=4", "--rebalance_every=1", "--checkpoint=saves", *low)
    assert "4 ranks on one cpu device, xla backend, bfloat16 with FP8" in capsys.readouterr().out
    # The weights and batches start the same on any number of ranks. Another seed's differ by 0.25.
    assert 0 < abs(metrics["loss"][0] - default_run[2]["loss"][0]) < 2e-2
    assert metrics["loss"][-1] < metrics["loss"][0] - 0.5
    record = json.loads((tmp_path / "saves/step_4/progress/metadata").read_text())
    in_order = 4 * np.reshape(record["recent_loads"], (4, 2, 4, -1)).sum(3).max(2)
    assert 1 < np.mean(metrics["fullest_rank"][1:]) < in_order[1:].mean() - 0.1


def test_shortest_text_of_any_bytes(tmp_path):
    data = ("\0né 漢字\n" * 100).encode("utf-16")[:SHORTEST_TEXT]
    (tmp_path / "text").write_bytes(data)
    _, held_out = byte_text.load(str(tmp_path / "text"))
    assert (
        byte_text.sample(held_out, 2, np.random.default_rng(0)).tolist() == [list(data[-65:])] * 2
    )


@pytest.fixture
def version_1(tmp_path):
    folder = shutil.copytree(examples.ROOT / "tests" / "data" / "checkpoint_v1", tmp_path / "v1")
    return folder, moe_model.Config(4, "float32", layers=1, hidden=4, expert_hidden=2, heads=1)


@pytest.mark.parametrize("inside", ["step_3", "step_3/arrays", "step_1", "best"])
def test_a_single_save_is_refused_and_left_as_it_is(version_1, inside):
    folder, config = version_1
    shutil.copytree(folder / "step_3", folder / "best")
    before = set(folder.rglob("*"))
    with pytest.raises(app.UsageError, match=f"a single save. Pass {folder} to resume"):
        checkpoints.Checkpoints(str(folder / inside), config, seed=7)
    assert set(folder.rglob("*")) == before


def test_a_cut_off_save_names_the_array(saves):
    """In a process of its own, since the reads that are under way outlive the failure."""
    shutil.rmtree(saves / f"step_{STEPS // 2}")
    file = max(saves.glob("*/arrays/**/d/*"), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:100])
    err = examples.refused("train_moe.py", *SHORT, *SAVING, cwd=saves.parent)
    assert re.search(r"cut off .*Error reading .* from step 0", err), err
    assert "pybind" not in err and "Traceback" not in err


def test_checkpoint_version_1_opens(version_1):
    """Two ranks wrote it under a placement. The losses are those of their next two steps."""
    folder, config = version_1
    saves = checkpoints.Checkpoints(str(folder), config, seed=7)
    progress = saves.read_progress()
    resumed = trainer.Trainer(config, ranks.make_ranks(1, local=True), steps=10)
    resumed.restore(saves.read_arrays(resumed.saved_shapes()), progress.step)
    saves.close()
    with jax.default_matmul_precision("float32"):
        losses = [resumed.train(np.arange(36).reshape(4, 9))["loss"] for _ in range(2)]
    np.testing.assert_allclose(losses, [5.775504, 5.703862], rtol=1e-5)
    assert (progress.step, progress.rng.integers(10**6)) == (3, 897213)
    assert np.shape(progress.planned_from) == (2, 1, 4)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--experts=16", "has --experts 24, and this one 16"),
        ("--seed=1", "has --seed 0, and this one 1"),
        ("--steps=3", f"at least the {STEPS} that 'saves' has done, found 3"),
    ],
)
def test_flags_that_do_not_fit_the_checkpoint(saves, here, argument, message):
    with pytest.raises(app.UsageError, match=message):
        here(*SAVING, argument)
    assert len(list(saves.iterdir())) == 2


def test_a_save_that_fails(tmp_path):
    saves = checkpoints.Checkpoints(str(tmp_path / "saves"), moe_model.Config(2, "float32"), seed=0)
    (tmp_path / "saves").rmdir()
    (tmp_path / "saves").touch()
    with pytest.raises(app.UsageError, match=r"cannot save step 0 in .*Earlier saves are intact"):
        saves.save({"w": np.ones(2)}, checkpoints.Progress(np.random.default_rng(0)))
    saves.close()


def test_newer_or_damaged_checkpoint(saves, here, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    latest = saves / f"step_{STEPS}"
    shutil.rmtree(latest / "arrays")
    with pytest.raises(app.UsageError, match=f"step_{STEPS}, .* resume after step {STEPS // 2}"):
        here(*SAVING)
    (latest / "progress" / "metadata").write_text('{"version": 2}')
    with pytest.raises(app.UsageError, match=r"expected format version 1 .* found 2"):
        here(*SAVING)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--text=missing", "cannot read 'missing': No such file"),
        ("--text=.", "Is a directory"),
        ("--text=empty", f"at least {SHORTEST_TEXT} bytes, found 0"),
        ("--text=short", f"at least {SHORTEST_TEXT} bytes, found {SHORTEST_TEXT - 1}"),
        ("short", "use --text"),
        ("--steps=0", "--steps=0"),
        ("--ranks=5", "multiples of the 5 ranks, found 8 and 24"),
        ("--batch=5", "multiples of the 8 ranks, found 5 and 24"),
        ("--spare=25", "at most the 24 experts"),
        ("--metrics=missing/out.json", "cannot write 'missing/out.json'"),
        ("--checkpoint=empty", "cannot write in 'empty': File exists"),
        ("--checkpoint=", "--checkpoint is empty"),
    ],
)
def test_bad_input(tmp_path, here, argument, message):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_bytes(b"x" * (SHORTEST_TEXT - 1))
    with pytest.raises((app.UsageError, flags.Error), match=message):
        here(argument)


def test_an_error_is_one_message(tmp_path):
    err = examples.refused("train_moe.py", "--backend=cuda", cwd=tmp_path)
    assert "--backend cuda: " in err and "Traceback" not in err
    assert "--checkpoint_every" not in err
