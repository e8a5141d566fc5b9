"""The kernels for Hopper, in Pallas Mosaic GPU, for 16-bit operands."""

from jax_ep._experts.kernels.sm90 import fused
from jax_ep._experts.kernels.sm90.products import outer, product

__all__ = ["fused", "outer", "product"]
