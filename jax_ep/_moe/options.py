"""The settings that `moe` and `nn.MoE` share."""

import dataclasses
import math

import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_ep._common import checks
from jax_ep._common.quantization import FP8


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEOptions:
    """How a layer moves its tokens.

    Attributes:
      capacity_factor: a rank's rows, as a multiple of what balanced routing sends it. `math.inf`
        holds the worst case. None gives 1.75 if `dropless`, and the worst case if not or if that
        is small: 4096 rows, or with the built-in experts on a GPU 128 MiB more.
      dropless: whether slots beyond the capacity run in further rounds, or are dropped. Further
        rounds allow first derivatives in reverse mode only.
      weights_first: applies the router's weights to the experts' inputs, not their outputs.
      token_spec: how the leading axes of x are split over the mesh. By default this is read from
        x's type, and Auto axes split the first axis that they divide. Tokens that are not split
        over the group's axis are shared out among its ranks.
      overlap: splits the tokens in two, so that one half's exchanges run beside the other's
        experts. None follows the group's `overlap`.
      mode: as in `dispatch`.
      precise: as in `combine`. A token's bits then depend on neither the batch nor its rounds.
      fp8: as in `dispatch`.
      fp8_matmul: the built-in experts multiply in FP8, forward and backward. Tokens and their
        cotangents are then sent as FP8. It allows first derivatives in reverse mode only.
      gradient_dtype: `jnp.float32` sums the parameters' gradients over ranks in float32. By default
        they are summed in the dtype that the experts compute in, which moves fewer bytes.
    """

    capacity_factor: float | None = None
    dropless: bool = True
    weights_first: bool = False
    token_spec: PartitionSpec | None = None
    overlap: bool | None = None
    mode: str = "auto"
    precise: bool = False
    fp8: FP8 | None = None
    fp8_matmul: bool = False
    gradient_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        if self.capacity_factor is not None and self.capacity_factor != math.inf:
            checks.positive("capacity_factor", self.capacity_factor)
        for name in ("dropless", "weights_first", "precise", "fp8_matmul"):
            checks.flag(name, getattr(self, name))
        if self.overlap is not None:
            checks.flag("overlap", self.overlap)
        checks.choice("mode", self.mode, ("auto", "throughput", "latency"))
        if self.token_spec is not None:
            checks.instance("token_spec", self.token_spec, PartitionSpec, 'jax.P(("dp", "ep"))')
        if self.gradient_dtype not in (None, "float32", jnp.float32, jnp.dtype("float32")):
            raise TypeError(
                f"expected gradient_dtype to be float32 or None, found {self.gradient_dtype!r}. "
                "Pass jnp.float32."
            )
        if self.fp8 is not None:
            checks.instance("fp8", self.fp8, FP8, "jax_ep.FP8()")
            if self.weights_first and not self.fp8.dequantize:
                raise ValueError(
                    "expected rows that weights_first can scale, found FP8(dequantize=False). "
                    "Pass FP8()."
                )
