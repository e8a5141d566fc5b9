"""Copies whose lines leave the L2 cache first. Pallas lacks that, so its instruction is redone."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from jax_ep._experts.kernels.sm90.problem import Ref


def read_once(source: Ref, target: Ref, barrier: Ref) -> None:
    """Or weights would push all else out of the cache, even the code of the kernels around them."""
    plgpu.copy_gmem_to_smem(source, target, barrier)

    @plgpu.inline_mgpu()
    def add_policy(_: Any) -> None:
        kind: Any = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp
        copies: list[Any] = [op for op in ir.InsertionPoint.current.block if isinstance(op, kind)]
        for copy in copies[-1:]:  # A later JAX may write it another way, which costs only time.
            text = "createpolicy.fractional.L2::evict_first.b64 $0;"
            policy = llvm.inline_asm(ir.IntegerType.get_signless(64), [], text, "=l")
            operands: Any = copy.dstMem, copy.tmaDescriptor, copy.coordinates, copy.mbar, []
            kind(*operands, l2CacheHint=policy, predicate=copy.predicate)
            copy.erase()

    add_policy()
