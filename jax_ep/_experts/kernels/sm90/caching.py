"""Copies whose lines leave the L2 cache first. Pallas lacks that, so its instruction is redone."""

import re
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from jax_ep._experts.kernels.sm90.problem import Ref

_POLICY = "createpolicy.fractional.L2::evict_first.b64"
_COPY_TEXT = re.compile(r"(.*cp\.async\.bulk\.tensor\S*complete_tx::bytes) (.*);")


def read_once(source: Ref, target: Ref, barrier: Ref) -> None:
    """Or weights would push all else out of the cache, even the code of the kernels around them."""
    plgpu.copy_gmem_to_smem(source, target, barrier)

    @plgpu.inline_mgpu()
    def add_policy(_: Any) -> None:
        # A later JAX may write the copy in yet another way, which costs only time.
        for op in reversed(list(ir.InsertionPoint.current.block)):
            if _hint(op):
                break

    add_policy()


def _hint(op: Any) -> bool:
    """Gives `op` the policy if it is a copy: an operation in JAX 0.11, and PTX in 0.12."""
    if op.name == "nvvm.cp.async.bulk.tensor.shared.cluster.global":
        policy: Any = llvm.inline_asm(ir.IntegerType.get_signless(64), [], f"{_POLICY} $0;", "=l")
        kind: Any = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp
        operands = op.dstMem, op.tmaDescriptor, op.coordinates, op.mbar
        kind(*operands, [], l2CacheHint=policy, predicate=op.predicate)
        op.erase()
        return True
    if op.name == "llvm.inline_asm" and (found := _COPY_TEXT.fullmatch(op.asm_string.value)):
        copy = f"{found[1]}.L2::cache_hint {found[2]}, policy;"
        op.asm_string = ir.StringAttr.get(f"{{ .reg .b64 policy; {_POLICY} policy; {copy} }}")
        return True
    return False
