"""Low-rank terms beside a network's two matrices: x·W + (x·A)·B. The sum W + A·B is never made."""

from collections.abc import Callable, Mapping

import jax

# A and B of each matrix. Their other axes are the matrix's own.
FACTORS = {"w_in": ("lora_in_a", "lora_in_b"), "w_out": ("lora_out_a", "lora_out_b")}


def added(
    y: jax.Array,
    matmul: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    params: Mapping[str, jax.Array],
    name: str,
) -> jax.Array:
    """y, which is x times the matrix of that name, plus its low-rank term if `params` has one."""
    if FACTORS[name][0] not in params:
        return y
    a, b = (params[factor] for factor in FACTORS[name])
    return y + matmul(matmul(x, a), jax.lax.collapse(b, b.ndim - 2) if name == "w_in" else b)
