"""Times compiled calls, and the copy that sets the floor."""

import collections
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ep.bench._ranks import smallest

_SAMPLES = 9
_SAMPLE_SECONDS = 0.04
_MOST_CALLS = 100


def _seconds_per_call(call: Callable[[], Any], calls: int, kept: int | None) -> float:
    start = time.perf_counter()
    # The host runs ahead of the device, so its latency is paid once and not for each call.
    results = jax.block_until_ready([*collections.deque((call() for _ in range(calls)), kept)])
    seconds = time.perf_counter() - start
    del results  # only now, so that freeing them is not timed
    return seconds / calls


def sample(call: Callable[[], Any], room: int, kept: int | None = None) -> list[float]:
    """Samples the seconds per call, with at most `room` calls queued, and all or `kept` results."""
    timed = functools.partial(_seconds_per_call, call, kept=kept)
    timed(1)
    calls = max(1, smallest(min(math.ceil(_SAMPLE_SECONDS / timed(1)), room, _MOST_CALLS)))
    timed(calls)  # grows the memory pool
    return [timed(calls) for _ in range(_SAMPLES)]


def copy_rate() -> float:
    """Bytes read plus bytes written per second, on this process's first device."""
    device = jax.local_devices()[0]
    # Far beyond any cache, and long enough to hide the launch.
    size, copies = (2**27, 1) if device.platform == "cpu" else (2**31, 16)
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        size = min(size, limit // 4 // 2**20 * 2**20)
    source = jax.jit(lambda: lax.iota(jnp.uint32, size // 4) * np.uint32(0x9E3779B1))()
    # Inverting the bits is free, and XLA cannot answer it with an alias of the input. Each copy
    # overwrites the one before, so a long queue of them needs neither memory nor fresh pages.
    copy = jax.jit(lambda a, _: ~a, donate_argnums=1, keep_unused=True)
    target = copy(source, jnp.zeros_like(source))
    rates = []
    for _ in range(_SAMPLES):
        target.block_until_ready()
        start = time.perf_counter()
        for _ in range(copies):
            target = copy(source, target)
        target.block_until_ready()
        rates.append(2 * size * copies / (time.perf_counter() - start))
    return float(np.median(rates))


def dense_rate(dtype: Any) -> float:
    """Operations per second in a large product of random matrices, kept up as long as a call is."""
    size = 512 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = jax.jit(lambda a: a @ a)
    return 2 * size**3 / float(np.median(sample(lambda: product(matrix), _MOST_CALLS)))
