"""Many exchanges of mixed sizes, modes and dtypes with random delays, each checked on the device.

    python -m jax_ep.launch -n 8 --devices shared-gpu --mps -m tests.runtime.jobs.soak 100000

Routing and data change with every round, so nothing stale can pass for right. All values are small
integers or halves, which every dtype and FP8 hold exactly.
"""

import functools
import os
import random
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jax_ep
from tests.runtime import jobs
from tests.support.memory import resident_bytes

FP8 = jax_ep.FP8(power_of_two=True)
# T, H, K, dtype, mode, fp8
CALLS = [
    (1, 7168, 8, jnp.bfloat16, "latency", None),
    (8, 100, 3, jnp.float32, "throughput", None),
    (37, 2880, 4, jnp.float16, "latency", FP8),
    (128, 512, 8, jnp.bfloat16, "throughput", FP8),
    (700, 136, 2, jnp.float16, "throughput", None),
    (300, 33, 5, jnp.float32, "latency", None),
]
LOCAL_EXPERTS, ROUNDS_PER_CALL = 4, 10


def _hash(a, b):
    x = (jnp.uint32(a) * jnp.uint32(0x9E3779B1) + jnp.uint32(b)) * jnp.uint32(0x85EBCA6B)
    return ((x ^ (x >> 15)) * jnp.uint32(0xC2B2AE35) >> 8).astype(jnp.int32)


def _round(group, call, seed):
    """The number of wrong values in one layer's forward and backward exchanges."""
    tokens, hidden, slots, dtype, mode, fp8 = call
    rank, experts = jax.lax.axis_index("ep"), LOCAL_EXPERTS * group.size
    # Any rank can work out any slot from its label. Some rounds use a few experts only.
    spread = 1 + _hash(seed, 0) % (2 * experts)

    def expert(label):
        return _hash(seed, label + 1) % jnp.minimum(spread + 1, experts + 1) - 1

    def weight(label):
        return jnp.float32([0.5, 1, 2])[_hash(seed + 1, label) % 3]

    def token(label):
        return (_hash(_hash(seed, label // slots)[:, None], jnp.arange(hidden)) % 15 - 7).astype(
            dtype
        )

    everyone = jnp.arange(group.size * tokens * slots, dtype=jnp.int32)
    labels = everyone.reshape(group.size, tokens, slots)[rank]
    x, ids, weights = token(labels[:, 0]), expert(labels), weight(labels)
    options = {"group": group, "num_experts": experts, "mode": mode, "fp8": fp8}
    (rows, arrived), plan = jax_ep.dispatch((x, jax_ep.PerSlot(labels)), ids, **options)
    y, pull_back = jax.vjp(lambda r, w: jax_ep.combine(r, plan, w), rows, weights)
    # The cotangent is x, made to wait for y so that the CPU runs the exchanges in one order.
    d_rows, d_weights = pull_back(jnp.where(jnp.isnan(y), y, x))

    counts = (expert(everyone)[:, None] == rank * LOCAL_EXPERTS + jnp.arange(LOCAL_EXPERTS)).sum(0)
    index = jnp.arange(len(rows))
    real = index < counts.sum()
    local = (index[:, None] >= jnp.cumsum(counts)).sum(1)
    in_order = (arrived > jnp.roll(arrived, 1)) | (local != jnp.roll(local, 1)) | (index == 0)
    sent = jnp.where(real[:, None], token(arrived), 0)
    kept = ids >= 0
    squares = (x.astype(jnp.float32) ** 2).sum(1, keepdims=True)
    wrong = [
        plan.counts != counts,
        real & ~(in_order & (expert(arrived) == rank * LOCAL_EXPERTS + local)),
        rows != sent,
        y != x * (weights * kept).sum(1, keepdims=True),
        d_rows != sent * weight(arrived)[:, None],
        d_weights != squares * kept,
    ]
    return sum(mask.sum(dtype=jnp.int32) for mask in wrong)


def _rounds(group, call, first):
    def step(i, wrong):
        return wrong + _round(group, call, first + 2 * i)

    return jax.lax.fori_loop(0, ROUNDS_PER_CALL, step, jnp.zeros_like(first))


def main(exchanges):
    os.environ["JAX_EP_JITTER_US"] = "20"
    module, on_gpus = jobs.module(), jax.default_backend() == "gpu"
    choices, delays = random.Random(0), random.Random(jax.process_index())
    with jobs.group(heap_bytes=4 * 2**20) as group:
        programs = [jobs.spmd(functools.partial(_rounds, group, call)) for call in CALLS]

        def run(i):
            if delays.random() < 0.1:
                time.sleep(delays.random() * 0.005)
            (seed,) = jobs.put(np.full(group.size, choices.randrange(2**30), np.int32))
            wrong = jobs.own(programs[i](seed))
            assert not wrong.any(), f"{wrong} wrong values in {CALLS[i]}"
            return ROUNDS_PER_CALL * (3 if CALLS[i][4] == "latency" else 4)

        def memory():
            free = module.free_bytes(jax.local_devices()[0].local_hardware_id) if on_gpus else 0
            return np.array([resident_bytes(), -free, module.allocated_bytes()]) / 2**20

        # More passes let the resident size settle, where it is judged.
        for i in (3 if on_gpus else 1) * list(range(len(CALLS))):
            run(i)
        before, start, done = memory(), time.monotonic(), 0
        while done < exchanges:
            done += run(choices.randrange(len(CALLS)))
        growth = memory() - before
        run(0)  # No rank frees anything before all have measured.
    print(
        f"ok soak: {done} exchanges in {time.monotonic() - start:.1f} s; growth in MiB: "
        "host {:.1f}, device {:.1f}, heaps {:.1f}".format(*growth)
    )
    # Host kernels start threads for every call, and their stacks move the resident size.
    assert (growth < [16 if on_gpus else np.inf, 4, 1e-9]).all()


if __name__ == "__main__":
    main(int(sys.argv[1]))
