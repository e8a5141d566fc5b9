"""Loads and saves the MoE layers of published checkpoints.

Optional packages are imported where they are used, since the benchmarks need `families` alone.
"""

from jax_ep.models._architecture import Architecture
from jax_ep.models._checkpoint import Checkpoint
from jax_ep.models._export import export_layer
from jax_ep.models._load import load_layer, load_layers, load_params
from jax_ep.models._save import save_checkpoint

__all__ = [
    "Architecture",
    "Checkpoint",
    "export_layer",
    "load_layer",
    "load_layers",
    "load_params",
    "save_checkpoint",
]
