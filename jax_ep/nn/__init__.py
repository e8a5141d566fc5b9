"""The layer as a Flax NNX module."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(
        'jax_ep.nn expected Flax, found it not installed. Run pip install "jax-ep[flax]", or use '
        "jax_ep.moe, which needs none.",
        name="flax",
    )

from jax_ep.nn._body import Stats
from jax_ep.nn._layer import MoE, SelectionBias
from jax_ep.nn._restore import restore

__all__ = ["MoE", "SelectionBias", "Stats", "restore"]
