// Devices for tests without a GPU. Their memory is shared memory, so handles cross processes.
#include "csrc/platform/device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>

namespace jax_ep::device {
namespace {

struct Mapping {
  int file;
  size_t bytes;
};

std::mutex mutex;
std::map<char*, Mapping> mappings;
thread_local int selected = 0;

void check(bool ok, const char* action) {
  if (!ok) throw std::runtime_error(std::string("could not ") + action + ": " + strerror(errno));
}

char* map(int file) {
  struct stat status;
  check(file >= 0 && fstat(file, &status) == 0, "open shared memory");
  void* memory = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  check(memory != MAP_FAILED, "map shared memory");
  const std::lock_guard lock(mutex);
  return mappings.emplace(static_cast<char*>(memory), Mapping{file, size_t(status.st_size)})
      .first->first;
}

}  // namespace

const char* const kPlatform = "cpu";

void use(int ordinal) { selected = ordinal; }

Info prepare() { return {std::to_string(getpid()) + "-" + std::to_string(selected), 16, true}; }

std::string why_unreachable(const std::string&) { return ""; }

void enable_access(int) {}

// A launch has ended by the time it returns.
void synchronize() {}

size_t free_bytes() { return sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE); }

char* allocate(size_t bytes) {
  const int file = memfd_create("jax_ep", MFD_CLOEXEC);
  check(file >= 0 && ftruncate(file, bytes) == 0, "allocate shared memory");
  return map(file);
}

void release(char* memory) {
  const std::lock_guard lock(mutex);
  const Mapping mapping = mappings.extract(memory).mapped();
  munmap(memory, mapping.bytes);
  close(mapping.file);
}

void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

void* allocate_mapped(size_t bytes) { return std::calloc(bytes, 1); }

void release_mapped(void* memory) { std::free(memory); }

std::string export_handle(char* memory) {
  const std::lock_guard lock(mutex);
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(mappings.at(memory).file);
}

char* import_handle(const std::string& handle) {
  return map(open(handle.c_str(), O_RDWR | O_CLOEXEC));
}

void release_import(char* memory) { release(memory); }

}  // namespace jax_ep::device
