#include <nvshmem.h>
#include <nvshmemx.h>

#include "csrc/platform/cuda/wire.h"

namespace jax_ep {

__device__ void Wire::publish() { __threadfence_system(); }

__device__ void Wire::put(char* to, const char* from, int bytes) const {
  nvshmemx_putmem_nbi_warp(to, from, bytes, pe_);
}

__device__ void Wire::put_word(uint32_t* to, uint32_t value) const {
  nvshmem_uint32_p(to, value, pe_);
}

__device__ void Wire::complete() { nvshmem_quiet(); }

__device__ void Wire::fence() const { nvshmem_fence(); }

__device__ void Wire::signal(uint32_t* flag, uint32_t value) const {
  nvshmemx_signal_op(reinterpret_cast<uint64_t*>(flag), value, NVSHMEM_SIGNAL_SET, pe_);
}

// NVSHMEM's waits have no timeout, so flags are polled directly. A test that succeeds then does
// whatever the transport needs to make the network's earlier writes visible.
__device__ void Wire::settle(const uint32_t* flag) {
  nvshmem_uint64_test(reinterpret_cast<uint64_t*>(const_cast<uint32_t*>(flag)), NVSHMEM_CMP_GE, 0);
  __threadfence_system();
}

}  // namespace jax_ep
