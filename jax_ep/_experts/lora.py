"""Low-rank terms beside a network's two matrices: x·W + (x·A)·B. The sum W + A·B is never made."""

from collections.abc import Callable, Mapping

import jax

# A and B of each matrix. Their other axes are the matrix's own.
FACTORS = {"w_in": ("lora_in_a", "lora_in_b"), "w_out": ("lora_out_a", "lora_out_b")}


def project(
    matmul: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    params: Mapping[str, jax.Array],
    name: str,
) -> jax.Array:
    """x times the matrix of that name, plus its low-rank term if `params` has one."""

    def wide(w: jax.Array) -> jax.Array:
        # Gate and up are one matmul, so that x is read once and its gradient is no sum.
        return jax.lax.collapse(w, w.ndim - 2) if name == "w_in" else w

    y, (a, b) = matmul(x, wide(params[name])), FACTORS[name]
    return y + matmul(matmul(x, params[a]), wide(params[b])) if a in params else y
