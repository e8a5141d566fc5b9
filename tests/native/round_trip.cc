// csrc by itself, on host threads or on a GPU: two ranks on one device plan, dispatch and combine.
#include <vector>

#include "csrc/kernels/calls.h"
#include "csrc/platform/device.h"
#include "csrc/runtime/endpoint.h"
#include "tests/native/require.h"

namespace jax_ep::test {
namespace {

constexpr int kRanks = 2, kTokens = 2, kSlots = 2, kCapacity = 4, kScratchWords = 1024;

template <class T>
T* on_device(const std::vector<T>& values) {
  char* memory = device::allocate(values.size() * sizeof(T));
  device::copy(memory, values.data(), values.size() * sizeof(T));
  return reinterpret_cast<T*>(memory);
}

template <class T>
T* output(int per_rank) {
  return reinterpret_cast<T*>(device::allocate(kRanks * per_rank * sizeof(T)));
}

template <class T>
void expect(const T* array, const std::vector<T>& expected, const std::string& name) {
  std::vector<T> found(expected.size());
  device::copy(found.data(), array, found.size() * sizeof(T));
  std::string listed;
  for (const T value : found) listed += " " + std::to_string(value);
  require(found == expected, "wrong " + name + ":" + listed);
}

void round_trip() {
  device::use(0);
  device::prepare();
  const GroupConfig config{
      .ranks = kRanks, .sms = 1, .heap_bytes = 1 << 20, .timeout_seconds = 30, .jitter_ns = 0};
  Endpoint endpoint(config, /*ordinal=*/0, /*first_rank=*/0, /*local_ranks=*/kRanks);
  endpoint.connect();

  // Each rank has one expert, and a token is one number.
  const Shape shape{.tokens = kTokens,
                    .slots = kSlots,
                    .experts = kRanks,
                    .local_experts = 1,
                    .capacity = kCapacity,
                    .alignment = 1,
                    .zero_tail = true};
  const float* x = on_device<float>({10, 20, 30, 40});
  const float* weights = on_device<float>({1, 2, 3, 4, 5, 6, 7, 8});
  const PlanCall planned{
      .ids = on_device<int32_t>({0, 1, 1, -1, 1, 1, -1, 0}),
      .counts = output<int32_t>(1),
      .sizes = output<int32_t>(1),
      .kept = output<bool>(shape.all_slots()),
      .dropped = output<int32_t>(1),
      .routes = {output<int32_t>(shape.all_slots()), output<int32_t>(shape.all_slots()),
                 output<int32_t>(shape.bounds_size())}};
  int32_t* scratch = output<int32_t>(kScratchWords);
  float* rows = output<float>(kCapacity);
  float* y = output<float>(kTokens);

  endpoint.call([&](const Comm& comm) {
    plan(comm, shape, planned, scratch, kScratchWords, nullptr);
    dispatch(comm, shape, planned.routes, {.arrays = {{x, rows, DType::kF32, 1}}, .count = 1},
             nullptr);
    combine(comm, shape, planned.routes, {rows, weights, y, DType::kF32, 1, /*weighted=*/true},
            nullptr);
  });
  device::synchronize();

  require(endpoint.fault().empty(), endpoint.fault());
  expect(planned.counts, {2, 4}, "counts");
  expect(rows, {10, 40, 0, 0, 10, 20, 30, 30}, "rows");
  expect(y, {(1 + 2) * 10, 3 * 20, (5 + 6) * 30, 8 * 40}, "sums");
  endpoint.stop();
  endpoint.disconnect();
  endpoint.release();
}

}  // namespace
}  // namespace jax_ep::test

int main() { jax_ep::test::round_trip(); }
