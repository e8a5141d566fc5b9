"""Router choices: uniform, skewed, or recorded in a file. Every process builds the same ones."""

import zipfile
import zlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class InputError(Exception):
    """The flags or the routing file are unusable. The message says why."""


class Routing(NamedTuple):
    expert_ids: np.ndarray  # int32[R,T,K]; negative where a slot is masked
    weights: np.ndarray  # float32[R,T,K]


def draw(ranks: int, tokens: int, experts: int, slots: int, *, skewed: bool) -> Routing:
    """Draws each token's experts without repeats. Skewed popularity follows Zipf's law."""
    if slots > experts:
        raise InputError(f"cannot choose {slots} different experts out of {experts}.")
    rng = np.random.default_rng(0)
    rarity = 1.0 + rng.permutation(experts) if skewed else 1.0
    ids = np.empty((ranks, tokens, slots), np.int32)
    for rank in range(ranks):
        # The first K of E exponential clocks to ring are a weighted sample without replacement.
        clocks = rng.standard_exponential((tokens, experts)) * rarity
        ids[rank] = np.argpartition(clocks, slots - 1, axis=-1)[:, :slots]
    # No weight is so small that a lost slot would pass for rounding.
    weights = rng.uniform(0.5, 1.5, ids.shape)
    return Routing(ids, (weights / weights.sum(-1, keepdims=True)).astype(np.float32))


def load(path: str, only: int | None = None) -> list[Routing]:
    """Reads the layers of a file with `expert_ids` and `weights`, both [layers, R, T, K]."""
    ids, weights = _read(path)
    # NumPy saves JAX's own dtypes as nameless bytes. Of those, only bfloat16 takes two.
    if weights.dtype == np.dtype("V2"):
        weights = weights.view(jnp.bfloat16).astype(np.float32)
    if ids.ndim != 4 or ids.size == 0:
        raise InputError(
            f"{path}: expert_ids must have a shape [layers, ranks, tokens, slots] with no empty "
            f"axis, found {ids.shape}."
        )
    if weights.shape != ids.shape:
        raise InputError(
            f"{path}: weights must have the shape of expert_ids, {ids.shape}, "
            f"found {weights.shape}."
        )
    if ids.dtype.kind not in "iu":
        raise InputError(f"{path}: expert_ids must be integers, {_found(ids.dtype)} to int32.")
    if weights.dtype.kind != "f":
        raise InputError(f"{path}: weights must be floats, {_found(weights.dtype)} to float32.")
    if only is not None and not 0 <= only < len(ids):
        raise InputError(f"{path}: --layer must be from 0 to {len(ids) - 1}, found {only}.")
    chosen = range(len(ids)) if only is None else [only]
    return [_layer(path, ids[layer], weights[layer]) for layer in chosen]


def _found(dtype: np.dtype) -> str:
    nameless = f"{8 * dtype.itemsize}-bit values of a type that NumPy saves without its name"
    return f"found {nameless if dtype.kind == 'V' else dtype}. Before saving them, cast them"


def _layer(path: str, ids: np.ndarray, weights: np.ndarray) -> Routing:
    if not 0 <= int(ids.max()) < 2**31:
        raise InputError(f"{path}: the largest expert id must be in [0, 2^31), found {ids.max()}.")
    if not np.isfinite(weights[ids >= 0]).all():
        raise InputError(f"{path}: weights must be finite wherever the expert id is not negative.")
    return Routing(np.maximum(ids.astype(np.int64), -1).astype(np.int32), weights.astype("float32"))


def _read(path: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is not an .npz file, or is cut off. Use numpy.savez.")
            file.seek(0)
            with np.load(file) as arrays:
                if not {"expert_ids", "weights"} <= set(arrays.files):
                    raise InputError(
                        f"{path} must hold expert_ids and weights, found {arrays.files}."
                    )
                return np.asarray(arrays["expert_ids"]), np.asarray(arrays["weights"])
    except FileNotFoundError:
        raise InputError(
            f"--routing takes uniform, skewed or an .npz file, and there is no file {path!r}."
        ) from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def resize(routing: Routing, ranks: int, tokens: int) -> Routing:
    """Cuts or repeats a recording to the given numbers of ranks and tokens."""
    have_ranks, have_tokens, _ = routing.expert_ids.shape
    index = np.ix_(np.arange(ranks) % have_ranks, np.arange(tokens) % have_tokens)
    return Routing(routing.expert_ids[index], routing.weights[index])
