// Every kernel in the binary, so that all can be loaded before any waits for a peer.
#pragma once

#include <vector>

#include "csrc/platform/cuda/errors.h"
#include "csrc/platform/cuda/shape.h"

namespace jax_ep {

struct KernelEntry {
  const void* function;
  int fixed_bytes;
  bool has_ring;

  // On the current device.
  int shared_bytes() const {
    if (!has_ring) return fixed_bytes;
    int ordinal, limit;
    check_cuda(cudaGetDevice(&ordinal), "name the current device");
    check_cuda(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
               "ask for the size of shared memory");
    const int depth = least(kMaxRingDepth, (limit - kRingOffset) / kRingEntryBytes);
    return kRingOffset + most(1, depth) * kRingEntryBytes;
  }
};

inline std::vector<KernelEntry>& kernel_list() {
  static std::vector<KernelEntry> list;
  return list;
}

}  // namespace jax_ep
