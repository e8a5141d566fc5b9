// Loads that a warp has in flight, landing in shared memory. They hold no registers, so far more
// can be under way than plain loads allow. The whole warp calls each method.
#pragma once

#include "csrc/platform/cuda/team.h"

namespace jax_ep {

// An entry holds kRingUnits units for each thread, and a Note for all.
template <class Note>
class Ring {
  static_assert(sizeof(Note) <= kRingNoteBytes);

 public:
  EP_DEVICE explicit Ring(Team team) : lane_(team.thread() % kWarpThreads) {
    extern __shared__ Bits128 shared[];
    uint32_t bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    depth_ = (bytes - kRingOffset) / kRingEntryBytes;
    const int warp = (team.index() * kTeamThreads + team.thread()) / kWarpThreads;
    base_ = reinterpret_cast<char*>(shared) + kRingOffset + warp * kRingWarpBytes;
  }

  // How many entries there are. All must be fetched before the first is taken, and then each again
  // after it is taken.
  EP_DEVICE int depth() const { return depth_; }

  // Starts coherent loads of `count` units, which give way in L2. The entry's others will be zero.
  EP_DEVICE void fetch(int entry, const Bits128* from, int count, const Note& note) const {
    if (count > 0) {
      const uint32_t to = __cvta_generic_to_shared(units(entry));
      uint64_t once;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
      EP_UNROLL
      for (int i = 0; i < kRingUnits * kWarpThreads; i += kWarpThreads) {
        // With a size of 0, it reads nothing.
        asm volatile(
            "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to + 16 * i),
            "l"(from + lane_ + i), "r"(lane_ + i < count ? 16 : 0), "l"(once)
            : "memory");
      }
    } else {
      EP_UNROLL
      for (int i = 0; i < kRingUnits; ++i) units(entry)[i * kWarpThreads] = {};
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    warp_sync();
    if (lane_ == 0) *this->note(entry) = note;
  }

  // Waits for the oldest entry. A thread reads only the units that it has fetched itself.
  EP_DEVICE Note take(int entry, Bits128* loaded) const {
    await_oldest<kMaxRingDepth>();
    warp_sync();
    EP_UNROLL
    for (int i = 0; i < kRingUnits; ++i) loaded[i] = units(entry)[i * kWarpThreads];
    return *note(entry);
  }

 private:
  template <int kDepth>
  EP_DEVICE void await_oldest() const {
    if constexpr (kDepth > 1) {
      if (depth_ < kDepth) return await_oldest<kDepth - 1>();
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(kDepth - 1) : "memory");
  }

  EP_DEVICE Bits128* units(int entry) const {
    return reinterpret_cast<Bits128*>(base_ + entry * kRingEntryBytes) + lane_;
  }

  EP_DEVICE Note* note(int entry) const {
    return reinterpret_cast<Note*>(base_ + entry * kRingEntryBytes + kRingUnitBytes);
  }

  const int lane_;
  char* base_;
  int depth_;
};

}  // namespace jax_ep
