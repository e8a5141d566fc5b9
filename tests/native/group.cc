#include "tests/native/group.h"

#include <algorithm>
#include <thread>

#include "tests/native/require.h"

namespace jax_ep::test {
namespace {

// Outputs start as this, and have some of it after their end.
constexpr uint8_t kUnwritten = 0x5a;
constexpr int kMargin = 64;

Routes routes_of(std::vector<Bytes>& arrays) {
  const auto words = [&](int i) { return reinterpret_cast<int32_t*>(arrays[i].data()); };
  return {words(0), words(1), words(2)};
}

void check(const Comm& comm, const Output& output, const Bytes& found, Outcome outcome,
           const std::string& where) {
  for (int local = 0; local < comm.local_ranks; ++local) {
    const int rank = comm.first_rank + local;
    const Bytes expected =
        outcome == Outcome::kRight ? output.expected[rank] : Bytes(output.bytes, output.must_fill);
    const uint8_t* begin = found.data() + local * output.bytes;
    if (std::equal(expected.data(), expected.data() + expected.size(), begin)) continue;
    const auto [wanted, got] = std::mismatch(expected.begin(), expected.end(), begin);
    require(false, where + " on rank " + std::to_string(rank) + ": expected " +
                       std::to_string(*wanted) + " at byte " + std::to_string(got - begin) +
                       ", found " + std::to_string(*got));
  }
  require(std::count(found.end() - kMargin, found.end(), kUnwritten) == kMargin,
          where + ": written past its end");
}

}  // namespace

void Device::run(const Call& call, Outcome outcome) {
  endpoint.call([&](Comm narrowed) {
    if (stage_bytes) narrowed.layout.stage_bytes = stage_bytes;
    replay(narrowed, call, outcome);
  });
}

void Device::replay(const Comm& saved, const Call& call, Outcome outcome) {
  Buffers buffers;
  for (const PerRank& input : call.inputs) {
    Bytes& joined = buffers.inputs.emplace_back();
    for (int rank = saved.first_rank; rank < saved.first_rank + saved.local_ranks; ++rank) {
      joined.insert(joined.end(), input[rank].begin(), input[rank].end());
    }
  }
  for (const Output& output : call.outputs) {
    buffers.outputs.emplace_back(saved.local_ranks * output.bytes + kMargin, kUnwritten);
  }
  buffers.routes = routes_of(call.planning ? buffers.outputs : plans.at(call.plan));
  call.launch(saved, call.shape, buffers);
  const std::string fault = endpoint.fault();
  require(outcome == Outcome::kNaN || fault.empty(), call.name + ": " + fault);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    check(saved, call.outputs[i], buffers.outputs[i], outcome,
          call.name + ", " + call.outputs[i].name);
  }
  if (call.planning && outcome == Outcome::kRight) plans[call.plan] = std::move(buffers.outputs);
}

Group::Group(int ranks, int channels, uint32_t jitter_ns, int local_ranks,
             const std::vector<int>& nodes) {
  GroupConfig config{.ranks = ranks,
                     .sms = ceil_div(channels, kTeamsPerBlock),
                     .heap_bytes = 64 << 10,
                     .timeout_seconds = 60,
                     .jitter_ns = jitter_ns,
                     .nodes = nodes};
  while (config.layout().channels < channels || max_slots(config.layout()) < 32)
    config.heap_bytes += 64 << 10;
  for (int rank = 0; rank < ranks; rank += local_ranks) {
    devices.push_back(std::make_unique<Device>(config, rank, local_ranks));
  }
  for (const auto& device : devices) {
    // Not by handle: the sanitizer would take a second mapping for other memory.
    for (const auto& peer : devices) device->endpoint.add_peer(peer->endpoint);
    device->endpoint.connect();
    device->endpoint.call([&](const Comm& comm) { device->comm = comm; });
  }
}

void Group::on_each(const std::function<void(Device&)>& f) {
  std::vector<std::jthread> threads;
  for (const auto& device : devices) threads.emplace_back(std::cref(f), std::ref(*device));
}

void Group::close() {
  for (const auto& device : devices) device->endpoint.stop();
  for (const auto& device : devices) device->endpoint.disconnect();
  for (const auto& device : devices) device->endpoint.release();
}

}  // namespace jax_ep::test
