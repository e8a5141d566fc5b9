"""Planning and storing placements, and the report on a recorded routing."""

import json
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_ep import Placement
from jax_ep._placement import swaps
from jax_ep.bench import loads as report

DATA = Path(__file__).parents[1] / "data"
GRANITE = str(DATA / "granite_routing.npz")


def fullest(placement, loads):
    padded = np.pad(loads, (0, placement.num_ranks))
    totals = (padded[placement.experts] * placement.shares).sum(axis=1)
    return totals.max() / totals.mean()


def test_any_shape_gives_a_whole_placement_that_survives_json():
    rng = np.random.default_rng(0)
    for _ in range(40):
        ranks, experts = rng.integers(1, 10), rng.integers(1, 30)
        loads = rng.pareto(1, (rng.integers(1, 4), experts)) * (rng.random(experts) < rng.random())
        options = {"spare": rng.integers(min(experts, 4) + 1), "nodes": rng.integers(3, size=ranks)}
        placement = Placement.plan(loads, ranks, **options)
        homes = placement.experts[:, : -(-experts // ranks)]
        assert sorted(homes.flat) == list(range(homes.size))
        assert placement.num_replicas == homes.size + ranks * options["spare"]
        # Reading checks all the other rules.
        for twin in (
            Placement.from_json(placement.to_json()),
            Placement.plan(loads, ranks, **options),
        ):
            jax.tree.map(np.testing.assert_array_equal, twin, placement)


def test_one_hot_expert_goes_to_every_rank():
    loads = np.eye(32)[5]
    assert fullest(Placement.plan(loads, 8, spare=0), loads) == 8
    assert fullest(Placement.plan(loads, 8), loads) == pytest.approx(1)


def test_shares_level_what_equal_parts_cannot():
    placement = Placement.plan([9, 1], 2)
    assert fullest(placement, [9, 1]) == pytest.approx(1, abs=1e-3)


def test_zipf_on_64_ranks():
    loads = np.random.default_rng(0).permutation(1 / np.arange(1, 257))
    assert fullest(Placement.plan(loads, 64, nodes=np.arange(64) // 8), loads) < 1.1


def test_experts_that_are_busy_together_are_parted():
    samples = np.array([[9, 1, 9, 1], [1, 9, 1, 9]])
    for order in ([0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2]):
        placement = Placement.plan(samples[:, order], 2, spare=0)
        assert [fullest(placement, loads) for loads in samples[:, order]] == [1, 1]


def test_many_experts_and_samples_are_paired_in_little_memory(monkeypatch):
    monkeypatch.setattr(swaps, "_LEAST_STEPS", 0)
    monkeypatch.setattr(swaps, "_STEPS_PER_EXPERT", 0.05)
    rng = np.random.default_rng(0)
    # Each expert is busy on one of two topics. Only ranks with as much of each stay level.
    topics = rng.permutation(2048) % 2
    samples = rng.uniform(1, 2, 2048) * (1 + 3 * (topics == rng.integers(2, size=(100, 1))))
    tracemalloc.start()
    placement = Placement.plan(samples, 128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(fullest(placement, loads) for loads in samples) < 1.03
    assert peak < 8 * 2048**2 / 2  # half of a table of all pairs


def test_homes_leave_their_node_only_for_balance():
    nodes = np.array(list("abbab"))

    def strays(loads):
        placement = Placement.plan(loads, 5, spare=0, nodes=nodes)
        assert fullest(placement, loads) < 1.02
        return np.sum(nodes[placement.experts // 2] != nodes[:, None])

    assert strays([9, 9, 7, 7, 3, 3, 1, 1, 5, 5.1]) == 0
    assert strays([9, 5, 1, 5, 5, 5, 5, 5, 5, 5]) == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loads": []}, ValueError, r"found \(0,\)"),
        ({"loads": np.ones((2, 2, 2))}, ValueError, r"\[samples, E\] or \[E\]"),
        ({"loads": [1, -2]}, ValueError, "found -2.0 for expert 1"),
        ({"loads": [[1, 2], [np.nan, 1]]}, ValueError, "found nan for expert 0"),
        ({"loads": ["a"]}, TypeError, "to be numbers"),
        ({"num_ranks": 0}, ValueError, "num_ranks from 1"),
        ({"spare": -1}, ValueError, "spare from 0 to 2"),
        ({"spare": 1.0}, TypeError, "static integer"),
        ({"nodes": [0]}, ValueError, "each of the 2 ranks, found 1"),
        ({"nodes": 2}, TypeError, "a label for each rank"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Placement.plan(**{"loads": [1, 2], "num_ranks": 2} | arguments)


@pytest.mark.parametrize(
    "saved", [str, lambda text: f"\ufeff{text}\r\n", lambda text: text.encode("utf-16")]
)
def test_version_1_opens(saved):
    placement = Placement.from_json(saved((DATA / "placement_v1.json").read_text()))
    assert (placement.num_experts, placement.num_ranks, placement.spare) == (5, 3, 1)
    assert placement.experts.tolist() == [[0, 5, -1], [2, 3, 0], [1, 4, 0]]
    assert placement.shares[placement.experts == 0].tolist() == [0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 1, found 2. Upgrade"),
        ({"version": "1"}, "found '1': the placement is malformed"),
        ({"version": None}, "malformed"),
        ({"version": 0}, "malformed"),
        ({"format": "other"}, "found other JSON"),
        ({"num_experts": "5"}, "num_experts = '5'"),
        ({"experts": [[0], [1, 2]]}, "malformed"),
        ({"shares": [1]}, "one shape"),
        ({"nodes": [0]}, "node number"),
        ({"experts": [[0, 5, -1], [2, 2, 0], [1, 4, 0]]}, "exactly one home"),
        ({"experts": [[0, 5, -1], [2, 3, 4], [1, 4, 0]]}, "not among the first"),
        ({"experts": [[0, 5, 0], [2, 3, 0], [1, 4, 0]]}, "twice on one rank"),
        ({"shares": [[1, 1, 0], [1, 1, 1], [1, 1, 1]]}, "add up to 1"),
    ],
)
def test_damaged_json(change, message):
    text = json.dumps(json.loads((DATA / "placement_v1.json").read_text()) | change)
    with pytest.raises(ValueError, match=message):
        Placement.from_json(text)
    with pytest.raises(ValueError, match="as JSON"):
        Placement.from_json(text[:-1])


def test_granite_is_balanced_on_unseen_tokens(capsys):
    report._main([GRANITE, "--json"])
    out, table = capsys.readouterr()
    rows = [line.strip("|").split("|") for line in table.splitlines()[4:]]
    _, before, after, other_before, other_after, _ = np.array(rows, float).T
    written = [layer["later_after"] for layer in json.loads(out)["layers"]]
    np.testing.assert_allclose(written, after, atol=0.005)
    later = np.load(GRANITE)["expert_ids"][:, :, 512:]
    expected = [np.bincount(ids.ravel() // 4).max() / ids.size * 8 for ids in later]
    np.testing.assert_allclose(before, expected, atol=0.005)
    assert ((after >= 1) & (after <= 1.1)).all()
    assert (other_after < 1.15).all() and (other_before > 1.25).all()


@pytest.fixture
def tiny(tmp_path):
    ids = np.random.default_rng(0).integers(-1, 5, (1, 3, 5, 2))
    np.savez(tmp_path / "tiny.npz", expert_ids=ids, weights=np.ones(ids.shape))
    return str(tmp_path / "tiny.npz")


def test_plot(tiny, tmp_path):
    pytest.importorskip("matplotlib")
    report._main([tiny, "--ranks=2", "--node-size=1", f"--plot={tmp_path / 'loads.svg'}"])
    assert "Layer 0" in (tmp_path / "loads.svg").read_text()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--spare=-1", "--spare must be 0 or more"),
        ("--spare=9", "spare from 0 to 5"),
        ("--experts=4", "above the largest id, 4"),
        ("--plot=loads.png", "needs matplotlib"),
    ],
)
def test_bad_flags(tiny, capsys, monkeypatch, flag, message):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit):
        report._main([tiny, flag])
    assert message in capsys.readouterr().err
