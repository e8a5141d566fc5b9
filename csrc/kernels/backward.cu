// The weighted combine's gradients. A server pulls each token once, stores it scaled to each of its
// rows, and replies with its dot product with each, one float per piece. The owner adds those up.
#include "csrc/kernels/formats.h"
#include "csrc/kernels/requests.h"
#include "csrc/protocol/exchange.h"

namespace jax_ep {
namespace {

EP_ANYWHERE int pieces_of(int bytes, int row_bytes, DType dtype) {
  return ceil_div(bytes / (row_bytes % 16 == 0 ? 16 : bytes_of(dtype)), kWarpThreads * kDepth);
}

struct Backward {
  Traffic traffic;
  Routes routes;
  BackwardCall call;
  Tiling tiling;
  int tokens, replies;  // offsets in a stage
  int node_bytes;       // each node replies into a region of its own, which goes back in one put
  int pieces;           // replies per slot

  using Shared = Requests;

  EP_DEVICE int steps(const Channel& channel) const {
    return traffic.schedule.steps(channel.index);
  }
  EP_DEVICE const uint32_t* fingerprint(int local) const {
    return traffic.fingerprint(routes, local);
  }

  EP_DEVICE int replies_of(const Channel& channel, int server) const {
    return replies + channel.node_of(server) * node_bytes;
  }

  EP_DEVICE int posted_bytes() const { return replies; }

  EP_DEVICE void pack(const Channel& channel, Shared& requests, int step, Parcel& parcel) const {
    traffic.pack(channel, step, call.with_rows, parcel);
    traffic.pack_tokens(channel, requests, step, tiling, tokens, parcel);
  }

  EP_DEVICE void add_replies(const Channel&, Shared&, int, int) const {}

  EP_DEVICE void pack_replies(const Channel& channel, int, Parcel& parcel) const {
    if (call.with_dots) parcel.add(replies_of(channel, channel.rank()), node_bytes);
  }

  EP_DEVICE bool post(const Channel& channel, Shared& requests, int step) const {
    traffic.post_tokens(channel, step, call.x, tiling, tokens);
    return traffic.post(channel, requests, step, true, routes,
                        call.with_rows ? call.weights : nullptr);
  }

  EP_DEVICE void serve(const Channel& channel, Shared& requests, int step) const {
    traffic.serve(channel, requests, step, {.words = call.with_rows}, [&](int jobs) {
      with_format(call.dtype, tiling.row,
                  [&]<class Format>(Format) { pull<Format>(channel, requests, step, jobs); });
    });
  }

  template <class Format>
  EP_DEVICE void pull(const Channel& channel, const Requests& requests, int step, int jobs) const {
    using Unit = typename Format::Unit;
    const Range columns = tiling.columns(traffic.tile(channel, step));
    const int capacity = traffic.shape.capacity;
    const Matrix<const void> rows(call.rows, channel.local, capacity, tiling.row, columns.begin);
    const Matrix<void> scaled(call.scaled, channel.local, capacity, tiling.row, columns.begin);
    const int64_t offset = channel.stage_offset(step);
    const auto work = [&](int j, Piece<kDepth, kWarpThreads> piece) {
      const Job job = requests.jobs[j];
      char* stage = channel.heap_of(job.owner) + offset;
      const Unit* from = as<Unit>(stage, tokens + job.token * tiling.tile) + piece.first;
      Unit x[kDepth] = {};
      piece.each([&](int i, int u) { x[i] = load_staged(from + u); });
      requests.each_row(job, [&](int row, uint32_t word, int n) {
        Unit y[kDepth] = {};
        if (call.with_dots)
          piece.each(
              [&](int i, int u) { y[i] = load_once(rows.row<Unit>(row) + piece.first + u); });
        float dot = 0;
        piece.each([&](int i, int u) {
          const Unit token = opaque(x[i]);
          const auto times_weight = [&](int c) {
            return Format::get(token, c) * bit_cast<float>(word);
          };
          if (call.with_rows)
            store_output(scaled.row<Unit>(row) + piece.first + u, Format::make(times_weight));
          if (!call.with_dots) return;
          EP_UNROLL
          for (int c = 0; c < Format::kCount; ++c)
            dot = fmaf(Format::get(token, c), Format::get(y[i], c), dot);
        });
        if (!call.with_dots) return;
        dot = warp_sum(dot);
        if (lane_of(channel.team) != 0) return;
        store_staged(as<float>(stage, replies_of(channel, channel.rank())) +
                         ((job.slot + n) * pieces + piece.index),
                     dot);
      });
    };
    for_each_piece<kDepth, kWarpThreads>(channel.team, jobs, columns.size / sizeof(Unit), work);
  }

  EP_DEVICE void after_serving(const Channel& channel, Shared&) const {
    if (!call.with_rows) return;
    traffic.zero_gaps(channel, traffic.bounds(routes, channel.local), call.scaled, tiling.row);
  }

  EP_DEVICE void collect(const Channel& channel, Shared&, int step) const {
    if (!call.with_dots) return;
    const Chunk chunk = traffic.chunk(channel, step);
    const int64_t first = traffic.first_slot(channel, chunk);
    const char* stage = channel.stage(channel.rank(), step);
    const int filled = pieces_of(tiling.columns(chunk.tile).size, tiling.row, call.dtype);
    for (int i = channel.team.thread(); i < chunk.tokens.size * traffic.shape.slots;
         i += kTeamThreads) {
      float sum = chunk.tile > 0 ? call.dots[first + i] : 0;
      const int server = routes.ranks[first + i], count = server >= 0 ? filled : 0;
      const float* staged = as<float>(stage, replies_of(channel, most(server, 0)));
      for (int done = 0; done < count; done += 8) {
        float terms[8] = {};
        const Piece<8> batch{0, done, count};
        batch.each([&](int j, int p) { terms[j] = load_staged(staged + i * pieces + done + p); });
        batch.each([&](int j, int) { sum += terms[j]; });
      }
      call.dots[first + i] = sum;
    }
  }

  EP_DEVICE void spoil(Team team, int local) const {
    const Shape& shape = traffic.shape;
    if (call.with_rows) traffic.spoil(team, local, call.scaled, shape.capacity, tiling.row);
    if (call.with_dots) traffic.spoil(team, local, call.dots, shape.tokens, 4 * shape.slots);
  }
};

}  // namespace

void backward(const Comm& comm, const Shape& shape, const Routes& routes, const BackwardCall& call,
              Stream stream) {
  const int row_bytes = call.hidden * bytes_of(call.dtype);
  const auto token_bytes = [&](int tiles) {
    const int tile = Tiling::of(row_bytes, tiles).tile;
    return tile +
           int64_t{4} * comm.layout.nodes * shape.slots * pieces_of(tile, row_bytes, call.dtype);
  };
  // No strips: one channel adds up all of a dot product.
  const Schedule schedule = Schedule::of(comm.layout, shape, {token_bytes, token_step_bytes(comm)});
  const Tiling tiling = Tiling::of(row_bytes, schedule.tiles());
  Regions regions(schedule, shape);
  const int tokens = regions.take(int64_t{schedule.chunk_tokens} * tiling.tile);
  const int pieces = pieces_of(tiling.tile, row_bytes, call.dtype);
  const Backward op{{comm.layout, shape, schedule, regions.words()},
                    routes,
                    call,
                    tiling,
                    tokens,
                    regions.take(0),
                    4 * schedule.chunk_tokens * shape.slots * pieces,
                    pieces};
  const uint32_t options = (call.with_rows ? kWithRows : 0u) | (call.with_dots ? kWithDots : 0u);
  launch_exchange(comm, signature_of(Op::kBackward, shape, call.hidden, call.dtype, options), op,
                  stream);
}

}  // namespace jax_ep
