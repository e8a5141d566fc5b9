"""Settings that make latent faults show in tests. Both are off by default."""

import os

import jax.numpy as jnp


def tail_value(dtype: jnp.dtype, zero_tail: bool) -> float:
    """What JAX code writes after the last group: NaN if unspecified and `JAX_EP_NAN_TAIL=1`."""
    poison = not zero_tail and os.environ.get("JAX_EP_NAN_TAIL") == "1"
    return float("nan") if poison and jnp.issubdtype(dtype, jnp.floating) else 0


def jitter_ns() -> int:
    """The longest random delay before each signal of a new cuda group: `JAX_EP_JITTER_US`."""
    return int(float(os.environ.get("JAX_EP_JITTER_US", "0")) * 1000)
