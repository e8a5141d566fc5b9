"""A placement as JSON. Every release reads all earlier versions."""

import json
from typing import Any

import numpy as np

from jax_ep._placement.tables import MAX_EXPERTS

_FORMAT = "jax_ep.Placement"
_VERSION = 1
_ADVICE = "Pass the text that Placement.to_json returned."

# The number of experts, `experts`, `shares` and `nodes`.
Fields = tuple[int, np.ndarray, np.ndarray, np.ndarray]


def dump(num_experts: int, experts: np.ndarray, shares: np.ndarray, nodes: np.ndarray) -> str:
    arrays = {"experts": experts.tolist(), "shares": shares.tolist(), "nodes": nodes.tolist()}
    return json.dumps({"format": _FORMAT, "version": _VERSION, "num_experts": num_experts} | arrays)


def parse(text: Any) -> Fields:
    if not isinstance(text, str | bytes):
        raise TypeError(f"expected a placement as text, found {type(text).__name__}. {_ADVICE}")
    try:
        # A file's byte-order mark survives in its text, and json takes one only in bytes.
        stored = json.loads(text.encode() if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"expected a placement as JSON, found {error}. {_ADVICE}") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ValueError(f"expected JSON of the format {_FORMAT!r}, found other JSON. {_ADVICE}")
    version: Any = stored.get("version")
    if type(version) not in (int, float) or not version >= _VERSION or version % 1:
        found = repr(version) if "version" in stored else "none"
        raise ValueError(
            f"expected a version number, found {found}: the placement is malformed. {_ADVICE}"
        )
    if version > _VERSION:
        raise ValueError(
            f"expected a placement of version {_VERSION}, found {version}. "
            "Upgrade jax-ep to the release that wrote it."
        )
    try:
        fields = (
            stored["num_experts"],
            np.array(stored["experts"]),
            np.array(stored["shares"], np.float64),
            np.array(stored["nodes"]),
        )
    except (KeyError, OverflowError, TypeError, ValueError):
        fault = "a missing or malformed field"
    else:
        fault = _fault(*fields)
    if fault:
        raise ValueError(f"expected a whole placement, found {fault}. {_ADVICE}")
    return fields


def _fault(num_experts: Any, experts: np.ndarray, shares: np.ndarray, nodes: np.ndarray) -> str:
    if type(num_experts) is not int or not 0 < num_experts <= MAX_EXPERTS:
        return f"num_experts = {num_experts!r}"
    if experts.ndim != 2 or experts.dtype.kind != "i" or shares.shape != experts.shape:
        return "experts and shares that are not two tables of one shape"
    ranks, width = experts.shape
    if nodes.shape != (ranks,) or nodes.dtype.kind != "i":
        return "no node number for each rank"
    homes = -(-num_experts // ranks)
    if sorted(experts[:, :homes].flat) != list(range(ranks * homes)):
        return "an expert without exactly one home"
    if not set(experts[:, homes:].flat) <= {-1, *experts[:, : min(homes, width - homes)].flat}:
        return "a spare whose expert is not among the first of its rank"
    if any(len(set(own[own >= 0])) < np.sum(own >= 0) for own in experts):
        return "an expert twice on one rank"
    sums = np.bincount(experts.ravel() + 1, shares.ravel())
    if not ((shares >= 0).all() and sums[0] == 0 and np.allclose(sums[1:], 1, atol=1e-4)):
        return "shares that do not add up to 1 for each expert"
    return ""
