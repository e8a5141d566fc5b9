"""A stand-in for the collective that JAX cannot run on CPUs."""

import jax.numpy as jnp
from jax import lax


def ragged_all_to_all(operand, output, offsets, sizes, remote_offsets, received, *, axis_name):
    """What `lax.ragged_all_to_all` is documented to do, in operations that CPUs have."""
    operands = lax.all_gather(operand, axis_name)
    offsets, sizes, targets = (
        lax.all_to_all(a, axis_name, 0, 0) for a in (offsets, sizes, remote_offsets)
    )
    for source, rows in enumerate(operands):
        index = jnp.arange(len(output)) - targets[source]
        inside = (index >= 0) & (index < sizes[source]) & (sizes[source] == received[source])
        output = jnp.where(inside[:, None], rows[offsets[source] + index], output)
    return output
