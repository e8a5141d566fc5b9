"""The layer in plain NumPy, one token and one expert at a time. It shares no code with the library.

Values may be complex, for `oracle.derivative`; choices are made on their real parts.
"""

import jax
import numpy as np
import pytest

from tests.support import oracle


@pytest.fixture
def exact_matmuls():
    """By default a GPU rounds float32 operands to ten bits."""
    with jax.default_matmul_precision("highest"):
        yield


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    powers = np.exp(x - x.real.max())
    return powers / powers.sum()


def silu(x):
    return x * sigmoid(x)


def best(values, count):
    return np.argsort(-values.real, kind="stable")[:count]


SCORES = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "sqrt_softplus": lambda x: np.sqrt(np.log(1 + np.exp(x))),
}


def choose(scores, top_k, groups=1, top_groups=1, group_score="top2"):
    choice = scores.real.reshape(groups, -1).copy()
    strength = np.sort(choice)[:, -2:].sum(1) if group_score == "top2" else choice.max(1)
    choice[best(strength, groups)[top_groups:]] = -np.inf
    return best(choice.ravel(), top_k)


def route(logits, ids=None, score="softmax", normalize=True, scale=1, bias=0, **choice):
    """One token's ids, weights, and each expert's share of its scores."""
    scores = SCORES[score](logits)
    ids = choose(scores + bias, **choice) if ids is None else ids
    valid = (ids >= 0) & (ids < len(scores))
    weights = scores[ids * valid] * valid
    weights = weights / weights.sum() if normalize and valid.any() else weights
    return np.where(valid, ids, -1), scale * weights, scores / scores.sum()


def route_all(logits, expert_ids=None, sequences=None, **router):
    """ids, weights, load, balance loss and z-loss, for [N, E] logits.

    `sequences` labels the tokens that share a balance loss.
    """
    given = [None] * len(logits) if expert_ids is None else expert_ids
    routed = (route(row, ids, **router) for row, ids in zip(logits, given, strict=True))
    ids, weights, shares = map(np.array, zip(*routed, strict=True))
    experts = logits.shape[1]

    def count(ids):
        return np.bincount(ids[ids >= 0], minlength=experts)

    def balance(own):
        load = count(ids[own])
        return experts * (load / max(load.sum(), 1) * shares[own].mean(0)).sum()

    labels = np.zeros(len(ids)) if sequences is None else sequences
    mean = np.mean([balance(labels == label) for label in np.unique(labels)])
    return ids, weights, count(ids), mean, (np.log(np.exp(logits).sum(1)) ** 2).mean()


def mix(x, ids, weights, expert, num_experts, weights_first=False):
    """Each token's weighted sum of `expert(e, token)`, over its valid slots."""
    out = np.zeros((*x.shape[:-1], len(expert(0, np.zeros(x.shape[-1])))), complex)
    for slot in np.ndindex(ids.shape):
        token, e, weight = slot[:-1], ids[slot], weights[slot]
        if 0 <= e < num_experts:
            out[token] += (
                expert(e, weight * x[token]) if weights_first else weight * expert(e, x[token])
            )
    return out


def network(p, x, activate):
    h = np.tensordot(x, p["w_in"], 1) + p.get("b_in", 0)
    return activate(*h) @ p["w_out"] + p.get("b_out", 0)


def merged(p, scale):
    """A network's arrays, with its low-rank terms added to its matrices."""
    p = dict(p)
    if "lora_in_a" in p:
        p["w_in"] = p["w_in"] + scale * np.einsum(
            "...hr,...rpf->...hpf", p.pop("lora_in_a"), p.pop("lora_in_b")
        )
        p["w_out"] = p["w_out"] + scale * p.pop("lora_out_a") @ p.pop("lora_out_b")
    return p


def layer(
    p,
    x,
    mask,
    router,
    activate=lambda gate, up: silu(gate) * up,
    weights_first=False,
    lora_scale=1,
    weights=None,
):
    """`nn.MoE`'s output, load, balance loss and z-loss, from its state as a dict.

    `router` is for `route_all`, and `weights` replace those that it gives.
    """
    p = p | {name: merged(p[name], lora_scale) for name in ("experts", "shared") if name in p}
    tokens = x[mask]
    logits = tokens @ p["router_kernel"] + p.get("router_bias", 0)
    ids, own, *stats = route_all(logits, **router, bias=p.get("selection_bias", 0))
    weights = own if weights is None else weights

    def expert(e, token):
        return network({name: w[e] for name, w in p["experts"].items()}, token, activate)

    routed = tokens @ p["latent_in"] if "latent_in" in p else tokens
    y = mix(routed, ids, weights, expert, logits.shape[1], weights_first)
    y = y @ p["latent_out"] if "latent_out" in p else y
    if "shared" in p:
        gate = sigmoid(tokens @ p["shared_gate"]) if "shared_gate" in p else 1
        y = y + gate * np.array([network(p["shared"], token, activate) for token in tokens])
    out = np.zeros(x.shape, complex)
    out[mask] = y
    return out, *stats


def assert_close(found, expected, tolerance=2e-5):
    found, expected = np.asarray(found, np.float64), np.real(expected)
    assert found.shape == expected.shape
    limit = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=limit, equal_nan=False)


def assert_gradients(loss, primals, gradients, tolerance=1e-4):
    """Checks each leaf's gradient along two random directions, against `loss(primals)`."""
    leaves, tree = jax.tree.flatten(jax.tree.map(oracle.widen, primals))
    rng = np.random.default_rng(0)
    for i, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        gradient = np.asarray(gradient, np.float64)
        assert np.isfinite(gradient).all(), path
        for direction in rng.standard_normal((2, *gradient.shape)):
            expected = oracle.derivative(
                lambda leaf, i=i: loss(tree.unflatten([*leaves[:i], leaf, *leaves[i + 1 :]])),
                [leaves[i]],
                [direction],
            )
            error = abs((gradient * direction).sum() - expected)
            assert error <= tolerance * np.linalg.norm(gradient), (path, error, expected)
