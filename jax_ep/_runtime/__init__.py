"""What stands behind a group: its ranks' devices, the choice of backend, and the heaps."""

from jax_ep._runtime.heaps import Wait
from jax_ep._runtime.links import Link
from jax_ep._runtime.opening import Settings, open_backend
from jax_ep._runtime.topology import Topology

__all__ = ["Link", "Settings", "Topology", "Wait", "open_backend"]
