"""Which rank holds which expert, with replicas of the busiest."""

from jax_ep._placement.moving import move_experts
from jax_ep._placement.placement import Placement

__all__ = ["Placement", "move_experts"]
