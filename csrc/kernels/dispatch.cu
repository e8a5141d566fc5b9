// Dispatch along a finished plan.
#include "csrc/kernels/cargo.h"
#include "csrc/protocol/exchange.h"

namespace jax_ep {

struct Dispatch : OneWay {
  Traffic traffic;
  Cargo cargo;
  Routes routes;

  using Shared = Requests;

  EP_DEVICE int steps(const Channel& channel) const {
    return traffic.schedule.steps(channel.index);
  }
  EP_DEVICE const uint32_t* fingerprint(int local) const {
    return traffic.fingerprint(routes, local);
  }

  EP_DEVICE bool post(const Channel& channel, Shared& requests, int step) const {
    cargo.post(channel, traffic, step, cargo.casts() ? nullptr : &routes);
    return traffic.post(channel, requests, step, true, routes, nullptr);
  }

  EP_DEVICE void serve(const Channel& channel, Shared& requests, int step) const {
    traffic.serve(channel, requests, step, {.own = cargo.casts()},
                  [&](int jobs) { cargo.serve(channel, traffic, requests, step, jobs); });
  }

  EP_DEVICE void after_serving(const Channel& channel, Shared&) const {
    cargo.each_output([&](void* rows, int row_bytes) {
      traffic.zero_gaps(channel, traffic.bounds(routes, channel.local), rows, row_bytes);
    });
  }

  EP_DEVICE int posted_bytes() const { return cargo.end; }

  EP_DEVICE void pack(const Channel& channel, Shared& requests, int step, Parcel& parcel) const {
    traffic.pack(channel, step, false, parcel);
    cargo.pack(channel, traffic, requests, step, parcel);
  }

  EP_DEVICE void spoil(Team team, int local) const {
    cargo.each_output([&](void* rows, int row_bytes) {
      traffic.spoil(team, local, rows, traffic.shape.capacity, row_bytes);
    });
  }
};

void dispatch(const Comm& comm, const Shape& shape, const Routes& routes, const DispatchCall& call,
              Stream stream) {
  Traffic traffic;
  int counts;
  const Cargo cargo(comm, shape, call, 0, true, traffic, counts);
  launch_exchange(comm, Cargo::signature(shape, call, 0), Dispatch{{}, traffic, cargo, routes},
                  stream);
}

}  // namespace jax_ep
