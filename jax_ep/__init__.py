"""Expert-parallel dispatch and combine for Mixture-of-Experts models."""

from jax_ep._cargo import PerSlot
from jax_ep._combine import combine
from jax_ep._dispatch import dispatch, dispatch_slots, make_plan, redispatch
from jax_ep._fp8 import FP8, Quantized
from jax_ep._group import Group
from jax_ep._grouped_matmul import grouped_matmul
from jax_ep._layout import dispatch_layout
from jax_ep._memory import estimate_memory
from jax_ep._mesh import make_mesh
from jax_ep._moe import MoEOptions, MoEStats, Router, Routing, moe
from jax_ep._overlap import overlap
from jax_ep._placement import Placement, move_experts
from jax_ep._plan import Plan

__all__ = [
    "FP8",
    "Group",
    "MoEOptions",
    "MoEStats",
    "PerSlot",
    "Placement",
    "Plan",
    "Quantized",
    "Router",
    "Routing",
    "combine",
    "dispatch",
    "dispatch_layout",
    "dispatch_slots",
    "estimate_memory",
    "grouped_matmul",
    "make_mesh",
    "make_plan",
    "moe",
    "move_experts",
    "overlap",
    "redispatch",
]
