"""The whole layer: routing, rounds of dispatch, experts and combine, and their sharding."""

from jax_ep._moe.layer import moe
from jax_ep._moe.options import MoEOptions
from jax_ep._moe.router import Router, Routing
from jax_ep._moe.schedule import MoEStats

__all__ = ["MoEOptions", "MoEStats", "Router", "Routing", "moe"]
