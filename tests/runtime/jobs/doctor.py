"""The doctor, with the kernels on host threads."""

import sys
from unittest import mock

from jax_ep.doctor import __main__ as doctor
from tests.support import host_kernels

if __name__ == "__main__":
    with (
        host_kernels.in_place_of_cuda(),
        mock.patch.object(host_kernels.load(), "NVSHMEM_VERSION", "simulated", create=True),
    ):
        sys.exit(doctor.main())
