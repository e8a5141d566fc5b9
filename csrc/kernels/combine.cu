// Combine. The owner posts its routes and weights. Each server sums its rows of a token and writes
// the sum into the owner's stage, at the place of the first of their slots. The owner adds those
// up in slot order. When precise, each row is sent as it is, and the owner applies the weights.
// Rows on the owner's own rank are never staged: it reads them as it adds.
// On another node, the forwarder adds the sums of its ranks into the first, and sends only that.
#include "csrc/kernels/formats.h"
#include "csrc/kernels/requests.h"
#include "csrc/protocol/exchange.h"

namespace jax_ep {
namespace {

// One thread's sums for a piece.
template <class Format>
struct Sums {
  using Unit = typename Format::Unit;

  static constexpr int kThreads = Format::kCount > 1 ? kWarpThreads : kFewThreads;

  Piece<kDepth, kThreads> piece;
  float values[kDepth][Format::kCount] = {};

  // These take 96 of a thread's 128 registers. When it is short of more, ptxas moves the loads down
  // between the sums, which costs a fifth of the speed: benchmark after any change to this kernel.
  template <bool kPrecise>
  EP_DEVICE void add(float weight, const Unit* row) {
    Unit units[kDepth] = {};
    piece.each([&](int i, int u) { units[i] = load_once(row + piece.first + u); });
    EP_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      EP_UNROLL
      for (int c = 0; c < Format::kCount; ++c) {
        const float value = Format::get(units[i], c);
        float& sum = values[i][c];
        sum = kPrecise ? multiply_then_add(weight, value, sum) : fmaf(weight, value, sum);
      }
    }
  }

  EP_DEVICE Unit unit(int i) const {
    return Format::make([&](int c) { return values[i][c]; });
  }
};

struct Combine {
  Traffic traffic;
  Routes routes;
  CombineCall call;
  Tiling tiling;
  int replies;  // their offset in a stage: one tile per slot

  using Shared = Requests;

  EP_DEVICE int steps(const Channel& channel) const {
    return traffic.schedule.steps(channel.index);
  }
  EP_DEVICE const uint32_t* fingerprint(int local) const {
    return traffic.fingerprint(routes, local);
  }
  EP_DEVICE bool servers_weigh() const { return call.weighted && !call.precise; }

  EP_DEVICE bool post(const Channel& channel, Shared& requests, int step) const {
    return traffic.post(channel, requests, step, !call.precise, routes,
                        servers_weigh() ? call.weights : nullptr);
  }

  EP_DEVICE void serve(const Channel& channel, Shared& requests, int step) const {
    traffic.serve(channel, requests, step, {.words = servers_weigh(), .own = false}, [&](int jobs) {
      with_format(call.dtype, tiling.row,
                  [&]<class Format>(Format) { reply<Format>(channel, requests, step, jobs); });
    });
  }

  template <class Format>
  EP_DEVICE void reply(const Channel& channel, const Requests& requests, int step, int jobs) const {
    using Unit = typename Format::Unit;
    const Range columns = tiling.columns(traffic.tile(channel, step));
    const Matrix<const void> rows(call.rows, channel.local, traffic.shape.capacity, tiling.row,
                                  columns.begin);
    const int64_t region = channel.stage_offset(step) + replies;
    const auto sum = [&](int j, auto piece) {
      Sums<Format> sums{piece};
      requests.each_row(requests.jobs[j], [&](int row, uint32_t weight, int) {
        sums.template add<false>(bit_cast<float>(weight), rows.row<Unit>(row));
      });
      const Job job = requests.jobs[j];
      Unit* to =
          as<Unit>(channel.heap_of(job.owner), region + job.slot * tiling.tile) + piece.first;
      piece.each([&](int i, int u) { store_staged(to + u, sums.unit(i)); });
    };
    for_each_piece<kDepth, Sums<Format>::kThreads>(channel.team, jobs, columns.size / sizeof(Unit),
                                                   sum);
  }

  EP_DEVICE void after_serving(const Channel&, Shared&) const {}

  EP_DEVICE int posted_bytes() const { return replies; }

  EP_DEVICE void pack(const Channel& channel, Shared&, int step, Parcel& parcel) const {
    traffic.pack(channel, step, servers_weigh(), parcel);
  }

  // Whether no earlier slot of its token, which has a row, is on the same node.
  EP_DEVICE bool first_on_node(const Channel& channel, const char* stage, int slot) const {
    const auto node = [&](int i) {
      const int rank = load_staged(as<Request>(stage) + i).rank;
      return rank < 0 ? -1 : channel.node_of(rank);
    };
    bool first = true;
    for (int i = slot - slot % traffic.slots, own = node(slot); i < slot; ++i)
      first &= node(i) != own;
    return first;
  }

  // Whether a reply reaches the owner at its own place.
  EP_DEVICE bool arrives(const Channel& channel, const char* stage, int slot) const {
    return !channel.between_nodes() || call.precise ||
           channel.is(load_staged(as<Request>(stage) + slot).rank, kNeighbour) ||
           first_on_node(channel, stage, slot);
  }

  EP_DEVICE void add_replies(const Channel& channel, Shared& shared, int step, int owner) const {
    if (call.precise) return;
    const Chunk chunk = traffic.chunk(channel, step);
    const int slots = traffic.shape.slots;
    char* mirror = channel.stage(owner, step);
    EP_NO_UNROLL
    for (int i = channel.team.thread(); i < chunk.tokens.size * slots; i += kTeamThreads) {
      const Request request = load_staged(as<Request>(mirror) + i);
      shared.words[i] = request.leads && channel.is(request.rank, kNeighbour);
    }
    channel.team.sync();
    with_format(call.dtype, tiling.row, [&]<class Format>(Format) {
      using Unit = typename Format::Unit;
      const auto sum = [&](int token, auto piece) {
        const auto reply = [&](int slot) { return as<Unit>(mirror, replies + slot * tiling.tile); };
        int first = 0, count = 0;
        for (int slot = (token + 1) * slots - 1; slot >= token * slots; --slot) {
          if (shared.words[slot]) first = slot, ++count;
        }
        if (count < 2) return;
        Sums<Format> sums{piece};
        for (int slot = first; slot < (token + 1) * slots; ++slot) {
          if (shared.words[slot]) sums.template add<false>(1.0f, reply(slot));
        }
        piece.each(
            [&](int i, int u) { store_staged(reply(first) + piece.first + u, sums.unit(i)); });
      };
      for_each_piece<kDepth, Sums<Format>::kThreads>(
          channel.team, chunk.tokens.size, tiling.columns(chunk.tile).size / sizeof(Unit), sum);
    });
  }

  EP_DEVICE void pack_replies(const Channel& channel, int step, Parcel& parcel) const {
    const Chunk chunk = traffic.chunk(channel, step);
    const int count = chunk.tokens.size * traffic.shape.slots;
    EP_NO_UNROLL
    for (int done = 0; done < count; done += kWarpThreads) {
      const int slot = done + lane_of(channel.team);
      const int rank = slot < count ? load_staged(as<Request>(parcel.stage) + slot).rank : -1;
      const bool sent = rank >= 0 && channel.is(rank, kNeighbour) &&
                        (call.precise || first_on_node(channel, parcel.stage, slot));
      uint32_t lanes = warp_sum(uint32_t{sent} << lane_of(channel.team));
      EP_NO_UNROLL
      for (int i = done; lanes != 0; ++i, lanes >>= 1) {
        if (lanes & 1)
          parcel.add_payload(replies + i * tiling.tile, tiling.columns(chunk.tile).size);
      }
    }
  }

  EP_DEVICE void collect(const Channel& channel, Shared& shared, int step) const {
    const Chunk chunk = traffic.chunk(channel, step);
    const char* stage = channel.stage(channel.rank(), step);
    const int64_t first = traffic.first_slot(channel, chunk);
    EP_NO_UNROLL
    for (int i = channel.team.thread(); i < chunk.tokens.size * traffic.shape.slots;
         i += kTeamThreads) {
      Request request = load_staged(as<Request>(stage) + i);
      const float weight = call.weighted ? call.weights[first + i] : 1.0f;
      const bool own = request.rank == channel.rank();
      request.leads = own || (request.leads && arrives(channel, stage, i));
      shared.requests[i] = request;
      shared.words[i] = bit_cast<uint32_t>(own || call.precise ? weight : 1.0f);
    }
    channel.team.sync();
    with_format(call.dtype, tiling.row, [&]<class Format>(Format) {
      if (call.precise) {
        add_up<Format, true>(channel, shared, chunk, stage + replies);
      } else {
        add_up<Format, false>(channel, shared, chunk, stage + replies);
      }
    });
  }

  // Sums each token's own rows and replies: the slots in `terms` that lead.
  template <class Format, bool kPrecise>
  EP_DEVICE void add_up(const Channel& channel, const Requests& terms, const Chunk& chunk,
                        const char* region) const {
    using Unit = typename Format::Unit;
    const Range columns = tiling.columns(chunk.tile);
    const Shape& shape = traffic.shape;
    const Matrix<const void> rows(call.rows, channel.local, shape.capacity, tiling.row,
                                  columns.begin);
    const Matrix<void> out(call.out, channel.local, shape.tokens, tiling.row, columns.begin);
    const auto source = [&](int slot) {
      const Request term = terms.requests[slot];
      return term.rank == channel.rank() ? rows.row<Unit>(term.row)
                                         : as<Unit>(region, slot * tiling.tile);
    };
    const auto sum = [&](int token, auto piece) {
      Sums<Format> sums{piece};
      for (int slot = token * shape.slots; slot < (token + 1) * shape.slots; ++slot) {
        if (!terms.requests[slot].leads) continue;
        sums.template add<kPrecise>(bit_cast<float>(terms.words[slot]), source(slot));
      }
      Unit* to = out.row<Unit>(chunk.tokens.begin + token) + piece.first;
      piece.each([&](int i, int u) { store_output(to + u, sums.unit(i)); });
    };
    for_each_piece<kDepth, Sums<Format>::kThreads>(channel.team, chunk.tokens.size,
                                                   columns.size / sizeof(Unit), sum);
  }

  EP_DEVICE void spoil(Team team, int local) const {
    traffic.spoil(team, local, call.out, traffic.shape.tokens, tiling.row);
  }
};

}  // namespace

void combine(const Comm& comm, const Shape& shape, const Routes& routes, const CombineCall& call,
             Stream stream) {
  const int row_bytes = call.hidden * bytes_of(call.dtype);
  const auto token_bytes = [&](int tiles) {
    return int64_t{Tiling::of(row_bytes, tiles).tile} * shape.slots;
  };
  const Schedule schedule =
      Schedule::of(comm.layout, shape, {token_bytes, comm.layout.stage_bytes, row_bytes});
  Regions regions(schedule, shape);
  const Combine op{{comm.layout, shape, schedule, regions.words()},
                   routes,
                   call,
                   Tiling::of(row_bytes, schedule.tiles()),
                   regions.take(0)};
  const uint32_t options = (call.weighted ? kWeighted : 0u) | (call.precise ? kPrecise : 0u);
  launch_exchange(comm, signature_of(Op::kCombine, shape, call.hidden, call.dtype, options), op,
                  stream);
}

}  // namespace jax_ep
