"""What a careful user would write in plain JAX, to compare with."""

from jax_ep.bench._baseline.links import link_copy
from jax_ep.bench._baseline.plain import Plain

__all__ = ["Plain", "link_copy"]
