"""Generated routings against the oracle. Shapes are fixed, so each test compiles once."""

import hypothesis
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.support import contract, rigs
from tests.support.contract import BF16, F16, F32, Exchange


@st.composite
def _ids(draw, ranks, experts):
    shape = (ranks, contract.TOKENS, contract.SLOTS)
    any_id = st.integers(-2, experts + 1)
    # Mostly one value, which overloads an expert; or evenly spread over a few, which gives ties.
    if draw(st.booleans()):
        return draw(hnp.arrays(np.int32, shape, elements=any_id))
    pool = np.int32(draw(st.lists(any_id, min_size=1, max_size=2 * experts)))
    return np.random.default_rng(draw(st.integers(0, 2**16))).choice(pool, shape)


@rigs.on()
class PropertiesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("roomy", F32, {"alignment": 4}),
        ("tight", BF16, {"capacity": 31, "mode": "throughput"}),
        ("tight_aligned", F16, {"capacity": 43, "alignment": 8, "zero_tail": False}),
    )
    def test_any_routing_matches_the_oracle(self, dtype, options):
        group = self.rig.group()

        @hypothesis.given(_ids(group.size, contract.num_experts(group.size)), st.integers(0, 99))
        def check(ids, seed):
            Exchange(ids, dtype=dtype, seed=seed, **options).check(self.rig, group)

        check()
