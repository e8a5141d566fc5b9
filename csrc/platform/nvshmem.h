// NVSHMEM's host side. All but the first and the last are collective over its processes, and have
// no timeout. Failures throw std::runtime_error.
#pragma once

#include <cstdint>
#include <string>

namespace jax_ep::nvshmem {

extern const char* const kVersion;  // that was built against

std::string unique_id();
// Once per process, on the selected device.
void initialize(const std::string& id, int pe, int pes);
void finalize();
// It is never freed, since that would wait for dead processes too. Reuse it.
uintptr_t allocate(int64_t bytes);
// Where another PE's copy is mapped, or 0 if only puts reach it.
uintptr_t peer_address(uintptr_t memory, int pe);

}  // namespace jax_ep::nvshmem
