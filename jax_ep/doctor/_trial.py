"""Runs a layer forward and backward on a group, times it, and compares it exactly with NumPy."""

import collections
import functools
import statistics
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep._runtime.rendezvous import Rendezvous

AXIS = "ep"
LOCAL_RANKS = 4
SLOTS = 4
MODES = ("throughput", "latency")
WRONG_FIX = 'report the output of --json as a bug; meanwhile, try backend="xla"'

_LOCAL_EXPERTS = 2
_TIMED_CALLS = 5


class Size(NamedTuple):
    tokens: int
    hidden: int


SMALL = Size(32, 128)


class Outcome(NamedTuple):
    wrong: list[int]  # of this process's ranks
    seconds: float


def run(group: jax_ep.Group, mesh: Mesh | None, mode: str, size: Size, timeout: float) -> Outcome:
    """`mesh` is the group's, or None for a local group."""
    first, second = (_inputs(group.size, size, seed) for seed in range(2))
    arrays = _put(first, mesh)
    lowered = jax.jit(_map(functools.partial(_step, group, mode), mesh)).lower(*arrays)
    # Otherwise XLA's compiler waits for all processes of the job, even those outside the mesh.
    program = lowered.compile({"xla_gpu_shard_autotuning": False})
    if mesh is not None:
        # The timeout is short, so no rank should spend it waiting for another's compiler.
        Rendezvous(d.process_index for d in mesh.devices.flat).share("compiled", True, 2 * timeout)
    wrong = _wrong_ranks(program(*arrays), first)
    # With other inputs, so that what the first call left in a heap cannot pass for right.
    arrays, seconds = _put(second, mesh), []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        outputs = jax.block_until_ready(program(*arrays))
        seconds.append(time.perf_counter() - start)
    wrong |= _wrong_ranks(outputs, second)
    group.check()
    return Outcome(sorted(wrong), statistics.median(seconds))


def _inputs(ranks: int, size: Size, seed: int) -> tuple[np.ndarray, ...]:
    """Small whole numbers, whose sums are exact in any order. An id of -1 masks its slot."""
    rng = np.random.RandomState(seed)

    def tokens() -> np.ndarray:
        # Windows on one sequence, so that each process has room for the tokens of a whole cluster.
        values = rng.randint(-7, 8, ranks * size.tokens + size.hidden - 1).astype(np.float32)
        return np.lib.stride_tricks.sliding_window_view(values, size.hidden).reshape(ranks, *size)

    ids = rng.randint(-1, ranks * _LOCAL_EXPERTS, (ranks, size.tokens, SLOTS)).astype(np.int32)
    return tokens(), ids, rng.randint(1, 5, ids.shape).astype(np.float32), tokens()


def _put(inputs: tuple[np.ndarray, ...], mesh: Mesh | None) -> list[jax.Array]:
    if mesh is None:
        return [jax.device_put(array, jax.local_devices()[0]) for array in inputs]
    sharding = NamedSharding(mesh, P(AXIS))
    return [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in inputs]


def _map(step: Any, mesh: Mesh | None) -> Any:
    def shard(*blocks: jax.Array) -> Any:
        return jax.tree.map(lambda a: a[None], step(*(block[0] for block in blocks)))

    if mesh is None:
        return jax.vmap(step, axis_name=AXIS)
    return jax.shard_map(shard, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS))


def _step(
    group: jax_ep.Group, mode: str, x: jax.Array, ids: jax.Array, weights: jax.Array, dy: jax.Array
) -> tuple[jax.Array, ...]:
    """Each rank's experts multiply by a number of their own, so a row on the wrong rank shows."""

    def layer(x: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        experts = group.size * _LOCAL_EXPERTS
        rows, plan = jax_ep.dispatch(
            x, ids, group=group, num_experts=experts, capacity=2 * ids.size, mode=mode
        )
        factor = (jax.lax.axis_index(AXIS) + 1).astype(x.dtype)
        return jax_ep.combine(rows * factor, plan, weights), rows

    y, pull_back, rows = jax.vjp(layer, x, weights, has_aux=True)
    # The cotangent waits for y, so that every rank runs the exchanges in one order.
    return rows, y, *pull_back(jnp.where(jnp.isnan(y), y, dy))


def _wrong_ranks(outputs: tuple[jax.Array, ...], inputs: tuple[np.ndarray, ...]) -> set[int]:
    found = collections.defaultdict(list)
    for output in outputs:
        for shard in output.addressable_shards:
            for rank, block in enumerate(np.asarray(shard.data), shard.index[0].start or 0):
                found[rank].append(block)
    return {rank for rank, blocks in found.items() if not _is_right(rank, blocks, *inputs)}


def _is_right(rank: int, found: list[np.ndarray], *inputs: np.ndarray) -> bool:
    every_x, every_id = inputs[:2]
    experts = range(rank * _LOCAL_EXPERTS, (rank + 1) * _LOCAL_EXPERTS)
    real = np.concatenate([every_x[np.nonzero(every_id == expert)[:2]] for expert in experts])
    rows = np.pad(real, [(0, len(found[0]) - len(real)), (0, 0)])
    x, ids, weights, dy = (array[rank] for array in inputs)
    factors = (ids // _LOCAL_EXPERTS + 1).astype(np.float32)  # zero where masked
    gain = (factors * weights).sum(1, keepdims=True)
    expected = rows, x * gain, dy * gain, factors * (x * dy).sum(1, keepdims=True)
    return all(map(np.array_equal, found, expected))
