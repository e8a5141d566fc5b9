// One-sided writes to a rank on another node. A destination is named by the same place in this
// rank's heap. Writes may arrive late and in any order, unless a fence parts them.
#pragma once

#include "csrc/platform/base.h"

namespace jax_ep {

#ifdef JAX_EP_NVSHMEM
constexpr bool kHasNetwork = true;
#define EP_WIRE(...) __device__ __VA_ARGS__
#else
constexpr bool kHasNetwork = false;
#define EP_WIRE(...) \
  EP_DEVICE __VA_ARGS__ {}
#endif

// With NVSHMEM, wire_nvshmem.cu defines these, so that only it needs NVSHMEM's headers.
class Wire {
 public:
  // `address` is the peer's NVSHMEM PE.
  EP_DEVICE Wire(char*, uint64_t address) : pe_(address) {}

  // Before puts, for what this thread has written or has seen written.
  EP_WIRE(static void publish());
  // The whole warp calls it. `from` is in the heap, and may be read at any time until arrival.
  EP_WIRE(void put(char* to, const char* from, int bytes) const);
  EP_WIRE(void put_word(uint32_t* to, uint32_t value) const);
  // Returns when the warp's earlier writes have arrived, so their sources are free.
  EP_WIRE(static void complete());
  // Orders this thread's earlier words ahead of its later ones.
  EP_WIRE(void fence() const);
  // Sets the 8 bytes at `flag` at once.
  EP_WIRE(void signal(uint32_t* flag, uint32_t value) const);
  // After seeing an 8-byte aligned word change, and before reading what was fenced ahead of it.
  EP_WIRE(static void settle(const uint32_t* flag));

 private:
  int pe_;
};

#undef EP_WIRE

}  // namespace jax_ep
