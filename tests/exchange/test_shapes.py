"""Sizes that are odd, empty or taken from real models."""

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jax_ep
from tests.support import contract, rigs
from tests.support.contract import BF16, F16, F32, Exchange


@rigs.on()
class ShapesTest(parameterized.TestCase):
    @parameterized.parameters(1, 4)
    def test_no_tokens(self, alignment):
        group = self.rig.group()
        Exchange(contract.random_ids(group.size, tokens=0), alignment=alignment).check(
            self.rig, group
        )

    @parameterized.named_parameters(("jit", jax.jit), ("eager", lambda f: f))
    def test_no_tokens_through_a_whole_layer(self, compile_):
        group = self.rig.group()

        def layer(x, ids, weights, w):
            rows, plan = jax_ep.dispatch(x, ids, group=group, num_experts=group.size)
            return jax_ep.combine(jax_ep.grouped_matmul(rows, w, plan.group_sizes), plan, weights)

        ids = contract.random_ids(group.size, tokens=0)
        shapes = (group.size, 0, 8), ids.shape, (group.size, 1, 8, 4)
        x, weights, w = map(contract.normal, shapes)
        program = self.rig.spmd(group, layer)
        if compile_ is jax.jit:
            program = jax.grad(lambda *args, f=program: f(*args).sum(), (0, 2, 3))
        found = jax.tree.leaves(self.rig.call(group, compile_(program), x, ids, weights, w))
        for array, shape in zip(
            found, shapes if len(found) == 3 else [(group.size, 0, 4)], strict=True
        ):
            contract.assert_same(array, np.zeros(shape, F32))

    @parameterized.named_parameters(
        ("all_ones", 1, 1, 1, BF16, 1),
        ("h100_k33", 5, 100, 33, BF16, 1),
        ("h1536_k16", 5, 1536, 16, F16, 8),
        ("h3584_k10", 3, 3584, 10, F32, 1),
        ("t4095_h3", 4095, 3, 2, F16, 1),
    )
    @pytest.mark.once_on("xla_mesh")
    def test_sizes(self, tokens, hidden, slots, dtype, alignment):
        group = self.rig.group()
        ids = contract.random_ids(group.size, tokens, slots)
        Exchange(ids, hidden=hidden, dtype=dtype, alignment=alignment).check(self.rig, group)

    @parameterized.named_parameters(
        ("one_rank", 1, 5),
        ("three_ranks", 3, 9),
        ("six_ranks", 6, 16),
        ("six_experts_on_four_ranks", 4, 6),
        ("one_expert", 4, 1),
        ("33_local_experts", 4, 132),
    )
    def test_ranks_and_experts(self, ranks, experts):
        group = self.rig.group(self.rig.exactly(ranks))
        ids = contract.random_ids(ranks, tokens=29, experts=experts + 1)
        Exchange(ids, num_experts=experts, alignment=2).check(self.rig, group, full=False)

    @parameterized.named_parameters(
        ("deepseek_v3", 7168, 256, 8),
        ("kimi_k2", 7168, 384, 8),
        ("qwen3", 4096, 128, 8),
        ("qwen3_next", 2048, 512, 10),
        ("gpt_oss", 2880, 128, 4),
        ("mixtral", 4096, 8, 2),
        ("olmoe", 2048, 64, 8),
        ("granite", 1024, 32, 8),
        ("llama4", 5120, 16, 1),
        ("nemotron3", 1024, 512, 22),
    )
    @pytest.mark.once_on("xla_mesh")
    def test_model(self, hidden, experts, slots):
        group = self.rig.group()
        scores = contract.normal((group.size, 3, experts))
        ids = np.argsort(scores)[..., :slots].astype(np.int32)
        case = Exchange(ids, hidden=hidden, dtype=BF16, num_experts=experts, unique_ids=True)
        case.check(self.rig, group, full=False)
