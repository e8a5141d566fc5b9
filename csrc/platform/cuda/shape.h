// The shape of a block, which launches and kernels must agree on.
#pragma once

#include "csrc/platform/base.h"

namespace jax_ep {

constexpr int kWarpThreads = 32;
constexpr int kTeamThreads = 256;

// A kernel's Ring takes the shared memory from this offset on, in as many entries as the GPU has
// room for: one on SM86 and SM89, three on SM80.
constexpr int kRingOffset = 48 * 1024;
constexpr int kRingUnitBytes = kWarpThreads * kRingUnits * sizeof(Bits128);
constexpr int kRingNoteBytes = 128;  // keeps each warp's units aligned to a row of banks
constexpr int kRingWarpBytes = kRingUnitBytes + kRingNoteBytes;
constexpr int kRingEntryBytes = kTeamsPerBlock * kTeamThreads / kWarpThreads * kRingWarpBytes;
constexpr int kMaxRingDepth = 4;

}  // namespace jax_ep
