#include <nvshmem.h>
#include <nvshmemx.h>

#include <stdexcept>

#include "csrc/platform/nvshmem.h"

#define EP_QUOTE(x) #x
#define EP_TEXT(x) EP_QUOTE(x)

namespace jax_ep::nvshmem {
namespace {

void check(bool ok, const std::string& action) {
  if (!ok)
    throw std::runtime_error("NVSHMEM could not " + action + " (NVSHMEM_DEBUG=INFO says more)");
}

}  // namespace

const char* const kVersion = EP_TEXT(NVSHMEM_VENDOR_MAJOR_VERSION) "." EP_TEXT(
    NVSHMEM_VENDOR_MINOR_VERSION) "." EP_TEXT(NVSHMEM_VENDOR_PATCH_VERSION);

std::string unique_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  check(nvshmemx_get_uniqueid(&id) == 0, "make a unique id");
  return {reinterpret_cast<const char*>(&id), sizeof id};
}

void initialize(const std::string& bytes, int pe, int pes) {
  // NVSHMEM keeps a pointer to it.
  static nvshmemx_uniqueid_t id;
  bytes.copy(reinterpret_cast<char*>(&id), sizeof id);
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  check(nvshmemx_set_attr_uniqueid_args(pe, pes, &id, &attributes) == 0, "take the unique id");
  // This is nvshmemx_init_attr, less its call of exit() on failure. The build pins the version.
  const nvshmemi_version_t version{NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                                   NVSHMEM_VENDOR_PATCH_VERSION};
  int provided;
  check(nvshmemi_init_thread(NVSHMEM_THREAD_SERIALIZED, &provided, NVSHMEMX_INIT_WITH_UNIQUEID,
                             &attributes, version) == 0,
        "start");
  // Some failures are only logged, and would end the process at the first allocation.
  check(nvshmemx_init_status() >= NVSHMEM_STATUS_IS_INITIALIZED, "start");
}

void finalize() { nvshmem_finalize(); }

uintptr_t allocate(int64_t bytes) {
  void* memory = nvshmem_align(256, bytes);
  check(memory,
        "allocate the heap (see heap_bytes, XLA_PYTHON_CLIENT_MEM_FRACTION and "
        "NVSHMEM_SYMMETRIC_SIZE)");
  return reinterpret_cast<uintptr_t>(memory);
}

uintptr_t peer_address(uintptr_t memory, int pe) {
  return reinterpret_cast<uintptr_t>(nvshmem_ptr(reinterpret_cast<void*>(memory), pe));
}

}  // namespace jax_ep::nvshmem
