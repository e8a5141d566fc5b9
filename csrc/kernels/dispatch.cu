// Dispatch along a finished plan.
#include "csrc/kernels/payload.h"
#include "csrc/protocol/exchange.h"

namespace jax_ep {

struct Dispatch : OneWay {
  RequestQueue queue;
  Payload payload;
  Routes routes;

  using Shared = Requests;

  EP_DEVICE int steps(const Channel& channel) const { return queue.schedule.steps(channel.index); }
  EP_DEVICE const uint32_t* fingerprint(int local) const {
    return queue.fingerprint(routes, local);
  }

  EP_DEVICE bool post(const Channel& channel, Shared& requests, int step) const {
    payload.post(channel, queue, step, payload.cast.any() ? nullptr : &routes);
    return queue.post(channel, requests, step, true, routes, nullptr);
  }

  EP_DEVICE void serve(const Channel& channel, Shared& requests, int step, int) const {
    queue.serve(channel, requests, step, {.own = payload.cast.any()},
                [&](int jobs) { payload.serve(channel, queue, requests, step, jobs); });
  }

  EP_DEVICE void after_serving(const Channel& channel, Shared&) const {
    payload.each_output([&](void* rows, int row_bytes) {
      queue.zero_gaps(channel, queue.bounds(routes, channel.local), rows, row_bytes);
    });
  }

  EP_DEVICE Freight freight() const { return queue.packing.freight; }

  EP_DEVICE int pack(const Channel& channel, Shared& requests, int step, int node,
                     char* outbox) const {
    return pack_parcel(channel, queue, requests, step, node, outbox);
  }

  EP_DEVICE void fill_nan(Team team, int local) const {
    payload.each_output([&](void* rows, int row_bytes) {
      queue.fill_nan(team, local, rows, queue.shape.capacity, row_bytes);
    });
  }
};

void dispatch(const Comm& comm, const Shape& shape, const Routes& routes, const DispatchCall& call,
              Stream stream) {
  RequestQueue queue;
  int counts;
  const Payload payload(comm, shape, call, 0, true, queue, counts);
  launch_exchange(comm, Payload::signature(shape, call, 0), Dispatch{{}, queue, payload, routes},
                  stream);
}

}  // namespace jax_ep
