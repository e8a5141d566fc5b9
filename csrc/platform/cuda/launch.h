// Launches a kernel object: kernel(team, shared) runs on each team, with a Kernel::Shared each.
// It may use a Ring if Kernel::kHasRing is true.
#pragma once

#include "csrc/platform/cuda/errors.h"
#include "csrc/platform/cuda/kernel_list.h"
#include "csrc/platform/cuda/team.h"
#include "csrc/platform/cuda/wire.h"

namespace jax_ep {

// Profilers show a kernel by its type, so those are kept out of unnamed namespaces.
template <class Kernel>
__global__ void __launch_bounds__(kTeamThreads* kTeamsPerBlock, 1)
    run(const __grid_constant__ Kernel kernel) {
  extern __shared__ Bits128 shared[];
  const Team team;
  kernel(team, reinterpret_cast<typename Kernel::Shared*>(shared)[team.index()]);
}

template <class Kernel>
struct Listed {
  static constexpr int kSharedBytes = kTeamsPerBlock * sizeof(typename Kernel::Shared);
  static_assert(kSharedBytes <= (Kernel::kHasRing ? kRingOffset : 99 * 1024),
                "SM86 and SM89 give no more");
  static const KernelEntry entry;
};

template <class Kernel>
const KernelEntry Listed<Kernel>::entry = kernel_list().emplace_back(
    KernelEntry{reinterpret_cast<const void*>(run<Kernel>), kSharedBytes, Kernel::kHasRing});

template <class Kernel>
void launch(const Kernel& kernel, int blocks, Stream stream) {
  const KernelEntry& entry = Listed<Kernel>::entry;
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  // NVSHMEM asks that kernels which wait on it be launched so that all blocks are resident.
  const auto start = kHasNetwork ? cudaLaunchCooperativeKernel<void> : cudaLaunchKernel<void>;
  check_cuda(start(const_cast<void*>(entry.function), blocks, dim3(kTeamThreads, kTeamsPerBlock),
                   arguments, entry.shared_bytes(), static_cast<cudaStream_t>(stream)),
             "launch a kernel");
}

}  // namespace jax_ep
