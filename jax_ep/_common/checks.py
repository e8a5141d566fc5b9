"""Checks of single arguments. Each error says what was expected, what was found and what to do."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ROW_DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))
INT32_MAX = 2**31 - 1


def integer(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    """Returns a static integer in [least, most]."""
    if isinstance(value, bool | jax.core.Tracer) or not hasattr(value, "__index__"):
        raise TypeError(
            f"expected {name} to be a static integer, found {type(value).__name__} {value}. "
            "Pass a Python int; under jit, close over it or mark it static."
        )
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(
            f"expected {name} from {least} to {most}, found {number}. Pass a value in that range."
        )
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"expected {name} to be a static bool, found {type(value).__name__} {value}. "
            "Pass True or False."
        )
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(
            f"expected {name} to be one of {listed}, found {value!r}. Use one of them."
        )
    return value


def static_shape(name: str, shape: Sequence[Any]) -> None:
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise TypeError(
            f"expected {name} to have a static shape, found the symbolic {tuple(shape)}. The "
            "number of tokens sets the capacity, so it must be static: export once for each size, "
            "and pad with masked tokens."
        )


def matrix(name: str, value: Any, dims: str) -> Any:
    """Returns a two-dimensional array; `dims` names its dimensions."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(
            f"expected {name} to be an array of shape {dims}, found {type(value).__name__}. "
            "Convert it with jnp.asarray."
        )
    if len(value.shape) != 2:
        raise ValueError(
            f"expected {name} of shape {dims} on each rank, found {tuple(value.shape)}. "
            "Reshape it to two dimensions, with batch and sequence merged into the first."
        )
    static_shape(name, value.shape)
    return value


def payload(name: str, value: Any, dims: str, dtypes: Sequence[Any] = ROW_DTYPES) -> jax.Array:
    """Returns tokens or rows: a matrix of a supported dtype, at least one column wide."""
    array = jnp.asarray(matrix(name, value, dims))
    if array.dtype not in dtypes:
        raise TypeError(
            f"expected {name} in {' or '.join(map(str, dtypes))}, found {array.dtype}. "
            "Cast it with astype."
        )
    if not 1 <= array.shape[1] <= 2**26:
        raise ValueError(
            f"expected {name} of shape {dims} with H from 1 to 2**26, found {array.shape}. "
            "Pass at least one column, and split wider arrays."
        )
    return array


def per_slot(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """Returns an array with the [T, K] of a plan."""
    array = jnp.asarray(matrix(name, value, "[T, K]"))
    if array.shape != shape:
        raise ValueError(
            f"expected {name} of shape [T, K] = {shape}, as expert_ids, found {array.shape}. "
            "Pass one value per slot."
        )
    return array


def expert_ids(value: Any) -> jax.Array:
    """Returns [T, K] ids as int32, with ids that do not fit still outside every expert range."""
    ids = matrix("expert_ids", value, "[T, K]")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"expected expert_ids of an integer dtype, found {ids.dtype}. "
            "Pass the indices from jax.lax.top_k, not the scores."
        )
    if ids.shape[1] == 0:
        raise ValueError(
            f"expected expert_ids of shape [T, K] with K >= 1, found {tuple(ids.shape)}. "
            "Pass at least one slot per token; the id -1 masks it."
        )
    return int32_ids(ids)


def int32_ids(ids: Any) -> jax.Array:
    if ids.dtype.itemsize == 8:
        # Narrowing would wrap 2**32 + 3 round to expert 3.
        ids = ids.clip(0 if ids.dtype.kind == "u" else -1, INT32_MAX)
    return jnp.asarray(ids).astype(jnp.int32)


def float32_weights(weights: jax.Array) -> jax.Array:
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        raise TypeError(
            f"expected weights of a float dtype, found {weights.dtype}. "
            "Pass the router's scores, not its expert ids."
        )
    return weights.astype(jnp.float32)


def positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"expected {name} to be a static number, found {type(value).__name__} {value}. "
            "Pass a Python float."
        )
    if not 0 < float(value) < math.inf:
        raise ValueError(f"expected {name} above 0, found {value}. Pass a positive number.")


def instance(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"expected {name} to be a {kind.__name__}, found {type(value).__name__}. "
            f"Pass one such as {example}."
        )
