"""Programs that test_processes.py runs as several processes under jax_ep.launch.

They use the cuda backend: on GPUs if JAX has any, and else on host threads.
"""

import contextlib
import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep._runtime import native
from tests.support import host_kernels


def kernels():
    on_gpus = jax.default_backend() == "gpu"
    return contextlib.nullcontext() if on_gpus else host_kernels.in_place_of_cuda()


def module():
    with kernels():
        return native.load_nvshmem() if os.environ.get("JAX_EP_NODES") else native.load()


def mesh():
    return Mesh(np.array(jax.devices()), ("ep",))


def group(**options):
    with kernels():
        return jax_ep.Group(mesh(), "ep", **{"backend": "cuda", **options})


def spmd(fn, on=None):
    """Jits a per-rank function of arrays stacked as [R, ...]."""

    def shard(*blocks):
        return jax.tree.map(lambda a: a[None], fn(*(block[0] for block in blocks)))

    return jax.jit(jax.shard_map(shard, mesh=on or mesh(), in_specs=P("ep"), out_specs=P("ep")))


def put(*arrays, on=None):
    sharding = NamedSharding(on or mesh(), P("ep"))
    return [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in arrays]


def own(array):
    """This process's ranks of a stacked array. No collective is involved."""
    return np.concatenate([shard.data for shard in array.addressable_shards])


def own_ranks(array):
    return [shard.index[0].start or 0 for shard in array.addressable_shards]
