"""Inputs, layers and references for the tests of `moe`."""

import jax.numpy as jnp
import numpy as np

import jax_ep
from tests.support import moe_oracle

EXPERTS, HIDDEN, SLOTS, TOKENS = 8, 6, 2, 24
BALANCED = np.arange(TOKENS * SLOTS, dtype="i4").reshape(TOKENS, SLOTS) % EXPERTS
SKEWED = np.full_like(BALANCED, 5)
MIXED = np.random.default_rng(1).choice([-1, 0, 1, 1, 1, 4, 7, EXPERTS], BALANCED.shape)


def experts(w, rows, group_sizes):
    return jnp.tanh(jax_ep.grouped_matmul(rows, w, group_sizes, zero_tail=False))


def inputs(width=HIDDEN, count=EXPERTS):
    """x, weights, the experts' matrices, and a cotangent."""
    rng = np.random.default_rng(0)
    shapes = (TOKENS, HIDDEN), (TOKENS, SLOTS), (count, HIDDEN, width), (TOKENS, width)
    return [rng.normal(0, 0.5, shape).astype("f4") for shape in shapes]


def reference(ids, x, weights, w, weights_first=False):
    def expert(e, token):
        return np.tanh(token @ w[e])

    return moe_oracle.mix(x, ids, weights, expert, len(w), weights_first)


def make_layer(group, function=experts, count=EXPERTS, keywords=None, **options):
    settings = {"group": group, "num_experts": count, "zero_tail": False} | (keywords or {})
    settings["options"] = jax_ep.MoEOptions(**options)
    return lambda ids, x, weights, w: jax_ep.moe(x, ids, weights, function, w, **settings)


def local_group(ranks=4):
    return jax_ep.Group.local(ranks, "ep", backend="xla")
