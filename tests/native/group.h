// Ranks on threads. The sanitizer is blind to a race between accesses that anything orders, so
// while they run, devices share only the heaps and constant Calls: no lock, counter or stream.
// Endpoint::call locks its own endpoint alone, and a launch joins only the threads that it made.
#pragma once

#include <map>
#include <memory>

#include "csrc/runtime/endpoint.h"
#include "tests/native/calls.h"

namespace jax_ep::test {

enum class Outcome { kRight, kNaN };

struct Device {
  Device(const GroupConfig& config, int first_rank, int local_ranks)
      : endpoint(config, first_rank, first_rank, local_ranks) {}

  // Through Endpoint::call, so it throws if the group has failed.
  void run(const Call& call, Outcome outcome);
  // As a recorded launch would: with a saved Comm, and past the endpoint.
  void replay(const Comm& saved, const Call& call, Outcome outcome);

  int rank() const { return comm.first_rank; }

  Endpoint endpoint;
  Comm comm{};
  // Unless zero, `run` uses only this much of a stage. A heap with several channels has large
  // stages, which take too long to fill many times under the sanitizer.
  int stage_bytes = 0;
  // By plan: the routes, as the kernels wrote them.
  std::map<int, std::vector<Bytes>> plans;
};

class Group {
 public:
  // Each device gets `local_ranks` ranks, on the smallest heaps that have this many channels.
  Group(int ranks, int channels, uint32_t jitter_ns, int local_ranks = 1,
        const std::vector<int>& nodes = {});
  ~Group() { close(); }

  // Calls f for each device, on a thread of its own, and waits for them all.
  void on_each(const std::function<void(Device&)>& f);
  void close();

  std::vector<std::unique_ptr<Device>> devices;
};

}  // namespace jax_ep::test
