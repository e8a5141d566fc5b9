// The parts of planning. A slot's row is
//
//   its group's start + its expert's slots on earlier ranks + those before it on this rank.
//
// Every rank gets all counts and works out all ranks' groups and drops, so nothing else crosses.
#pragma once

#include "csrc/kernels/pieces.h"
#include "csrc/kernels/schedule.h"
#include "csrc/protocol/channel.h"

namespace jax_ep {

// What the team adds up while it plans. Zeroed by `Planner::begin`.
struct PlanTotals {
  uint32_t fingerprint;
  uint32_t dropped;
};

// What is static about planning.
struct Planning {
  Shape shape;
  PlanCall call;
  int experts;  // R·L
  int segments;
  Divisor groups, alignment, segment_size;

  Planning(const Shape& shape, const PlanCall& call, int ranks, int segments)
      : shape(shape),
        call(call),
        experts(ranks * shape.local_experts),
        segments(segments),
        groups(shape.local_experts),
        alignment(shape.alignment),
        segment_size(most(1, ceil_div(shape.all_slots(), segments))) {}

  EP_DEVICE int padded(int rows) const {
    return (rows + (shape.alignment - 1)) / alignment * shape.alignment;
  }
};

// One rank's planning, in a workspace of (3 + segments)·R·L words of global or shared memory.
class Planner {
 public:
  // It will route `slots`. Until then it keeps a word for each in `notes`, or else in its row.
  EP_DEVICE Planner(const Planning& planning, int local, int32_t* workspace, Range slots,
                    int32_t* notes = nullptr)
      : planning_(planning),
        shape_(planning.shape),
        call_(planning.call),
        local_(local),
        own_(workspace),
        slots_(slots),
        notes_(notes ? notes : call_.routes.rows + at(slots.begin)) {}

  // This rank's slot's expert, or -1.
  EP_DEVICE int expert(int slot) const {
    const int id = call_.ids[at(slot)];
    return uint32_t(id) < uint32_t(shape_.experts) ? id : -1;
  }

  // A warp counts one segment of the slots, and notes how many before each have its expert.
  EP_DEVICE void count(Team team, int segment) const {
    const int segment_size = planning_.segment_size.value();
    int32_t* seen = table(segment);
    const int begin = least<int64_t>(int64_t{segment} * segment_size, shape_.all_slots());
    const int size = least(segment_size, shape_.all_slots() - begin);
    const auto fetch = [&](int i) { return i < size ? expert(begin + i) : -1; };
    int next = fetch(lane_of(team));
    EP_NO_UNROLL
    for (int e = lane_of(team); e < planning_.experts; e += kWarpThreads) seen[e] = 0;
    EP_NO_UNROLL
    for (int done = 0; done < size; done += kWarpThreads) {
      const int i = done + lane_of(team), e = next;
      next = fetch(i + kWarpThreads);
      const Equals equals = warp_equals(e);
      warp_sync();
      const int before = e >= 0 ? seen[e] : 0;
      warp_sync();
      if (e < 0) continue;
      if (equals.before == 0) seen[e] = before + equals.total;
      if (slots_.contains(begin + i)) notes_[begin + i - slots_.begin] = before + equals.before;
    }
  }

  // False if the device does not hold the rank that the program takes it for.
  EP_DEVICE bool begin(const Channel& channel, PlanTotals& totals) const {
    if (channel.team.thread() != 0) return true;
    totals = {};
    const int claimed = call_.rank ? call_.rank[local_] : channel.rank();
    if (claimed != channel.rank()) channel.fail({.cause = kWrongRank, .theirs = uint32_t(claimed)});
    return claimed == channel.rank();
  }

  // Turns the segments' counts of some experts into running sums, and stages the totals.
  EP_DEVICE void post(Team team, Range experts, int32_t* staged) const {
    constexpr int kBatch = 8;
    EP_NO_UNROLL
    for (int i = team.thread(); i < experts.size; i += kTeamThreads) {
      const int e = experts.begin + i;
      int sum = 0;
      EP_NO_UNROLL
      for (int first = 0; first < planning_.segments; first += kBatch) {
        int counts[kBatch] = {};
        const Piece<kBatch> batch{0, first, planning_.segments};
        batch.each([&](int j, int s) { counts[j] = table(first + s)[e]; });
        batch.each([&](int j, int s) { table(first + s)[e] = sum, sum += counts[j]; });
      }
      own_[e] = sum;
      store_staged(staged + i, sum);
    }
  }

  // Adds up all ranks' staged counts. Unless null, earlier[R, L] gets each local expert's slots
  // on the ranks before each rank.
  EP_DEVICE void gather(const Channel& channel, PlanTotals& totals, int step, int offset,
                        Range experts, int32_t* earlier) const {
    constexpr int kBatch = 8;
    const int groups = shape_.local_experts;
    uint32_t hash = 0;
    EP_NO_UNROLL
    for (int i = channel.team.thread(); i < experts.size; i += kTeamThreads) {
      const int e = experts.begin + i, group = e - channel.rank() * groups;
      int sum = 0;
      uint32_t code = 0;
      EP_NO_UNROLL
      for (int first = 0; first < channel.ranks(); first += kBatch) {
        int counts[kBatch] = {};
        const Piece<kBatch> batch{0, first, channel.ranks()};
        batch.each([&](int j, int r) {
          counts[j] = load_staged(as<int32_t>(channel.stage(first + r, step), offset) + i);
        });
        batch.each([&](int j, int) {
          const int r = first + j;
          if (r == channel.rank()) first_row()[e] = sum;
          if (earlier && 0 <= group && group < groups) earlier[r * groups + group] = sum;
          code += counts[j] * ((2 * r + 1) * 0x9e3779b1u ^ r << 16);
          sum += counts[j];
        });
      }
      quota()[e] = sum;
      hash += mix(code, e);
    }
    hash = warp_sum(hash);
    if (lane_of(channel.team) == 0) add_relaxed(&totals.fingerprint, hash);
  }

  // Lays out every rank's groups, a warp to each, and this rank's into `bounds`.
  EP_DEVICE void settle(const Channel& channel, PlanTotals& totals, int32_t* bounds) const {
    const int groups = shape_.local_experts, lane = lane_of(channel.team);
    uint32_t dropped = 0;
    EP_NO_UNROLL
    for (int rank = warp_of(channel.team); rank < channel.ranks(); rank += kTeamWarps) {
      Cut cut = cut_of(quota() + rank * groups, lane);
      int end = 0;
      EP_NO_UNROLL
      for (int done = 0; done < groups; done += kWarpThreads) {
        const int g = done + lane, e = rank * groups + g;
        const int total = g < groups ? quota()[e] : 0;
        const int over = total > cut.level, over_before = warp_sum_before(over);
        const int kept = least(total, cut.level) + (over && over_before < cut.spare);
        const int size = planning_.padded(kept), start = end + warp_sum_before(size);
        cut.spare -= warp_sum(over);
        end += warp_sum(size);
        if (g >= groups) continue;
        const int before = first_row()[e];
        first_row()[e] = start + before;
        quota()[e] = kept - before;
        dropped += own_[e] - most(0, least(own_[e], kept - before));
        if (rank == channel.rank()) bounds[g] = start, bounds[groups + 1 + g] = kept;
      }
      if (rank == channel.rank() && lane == 0) bounds[groups] = end;
    }
    dropped = warp_sum(dropped);
    if (lane == 0 && dropped) add_relaxed(&totals.dropped, dropped);
  }

  // Writes the outputs that are not per slot. `bounds` may be the output itself.
  EP_DEVICE void publish(Team team, const PlanTotals& totals, const int32_t* bounds) const {
    const int groups = shape_.local_experts;
    int32_t* out = own_bounds();
    EP_NO_UNROLL
    for (int g = team.thread(); g < groups; g += kTeamThreads) {
      call_.counts[local_ * groups + g] = bounds[groups + 1 + g];
      call_.sizes[local_ * groups + g] = bounds[g + 1] - bounds[g];
    }
    EP_NO_UNROLL
    for (int i = team.thread(); out != bounds && i <= 2 * groups; i += kTeamThreads)
      out[i] = bounds[i];
    if (team.thread() != 0) return;
    out[2 * groups + 1] = totals.fingerprint;
    call_.dropped[local_] = totals.dropped;
  }

  // The number of this rank's earlier slots with expert e. Valid between `post` and `assign`.
  EP_DEVICE int position(int slot, int e) const {
    return notes_[slot - slots_.begin] + table(slot / planning_.segment_size)[e];
  }

  EP_DEVICE void assign(Team team) const {
    EP_NO_UNROLL
    for (int i = team.thread(); i < slots_.size; i += kTeamThreads) {
      const int slot = slots_.begin + i, e = expert(slot);
      const int index = e >= 0 ? position(slot, e) : 0;
      const bool kept = e >= 0 && index < quota()[e];
      route(slot, kept ? e / planning_.groups : -1, kept ? first_row()[e] + index : -1);
    }
  }

  // Makes a failed call's plan an empty one, whether or not `assign` is yet to run.
  EP_DEVICE void fill_nan(Team team, bool assigned) const {
    const int groups = shape_.local_experts;
    fill(team, call_.counts + local_ * groups, 4 * groups, 0);
    fill(team, call_.sizes + local_ * groups, 4 * groups, 0);
    fill(team, own_bounds(), 4 * shape_.bounds_size(), 0);
    fill(team, call_.dropped + local_, 4, 0);
    if (!assigned) return fill(team, quota(), 4 * planning_.experts, 0);
    EP_NO_UNROLL
    for (int slot = team.thread(); slot < shape_.all_slots(); slot += kTeamThreads)
      route(slot, -1, -1);
  }

  EP_DEVICE int32_t* own_bounds() const {
    return call_.routes.bounds + local_ * shape_.bounds_size();
  }

 private:
  // Dropping the fullest expert's last row until the groups fit cuts all down to the highest level
  // that fits. The first `spare` of those cut keep one row more, as there is room to pad it.
  struct Cut {
    int level;
    int spare;
  };

  EP_DEVICE Cut cut_of(const int32_t* totals, int lane) const {
    const auto rows_at = [&](int level) {
      int rows = 0;
      EP_NO_UNROLL
      for (int g = lane; g < shape_.local_experts; g += kWarpThreads) {
        rows += planning_.padded(least(totals[g], level));
      }
      return warp_sum(rows);
    };
    if (rows_at(INT32_MAX) <= shape_.capacity) return {INT32_MAX, 0};
    int level = 0;
    EP_NO_UNROLL
    for (int bit = 1 << 30; bit > 0; bit /= 2) {
      if (level + bit <= shape_.capacity && rows_at(level + bit) <= shape_.capacity) level += bit;
    }
    return {level, (shape_.capacity - rows_at(level)) / planning_.alignment};
  }

  EP_DEVICE void route(int slot, int rank, int row) const {
    call_.routes.ranks[at(slot)] = rank;
    call_.routes.rows[at(slot)] = row;
    call_.kept[at(slot)] = row >= 0;
  }

  EP_DEVICE int64_t at(int slot) const { return int64_t{local_} * shape_.all_slots() + slot; }
  // Per expert: all ranks' slots, and after `settle` how many of this rank's are kept at most.
  EP_DEVICE int32_t* quota() const { return own_ + planning_.experts; }
  // Per expert: earlier ranks' slots, and after `settle` the row of this rank's first.
  EP_DEVICE int32_t* first_row() const { return own_ + 2 * planning_.experts; }
  // Per expert: a segment's slots, and after `post` the earlier segments'.
  EP_DEVICE int32_t* table(int segment) const {
    return own_ + int64_t{3 + segment} * planning_.experts;
  }

  const Planning& planning_;
  const Shape& shape_;
  const PlanCall& call_;
  const int local_;
  int32_t* const own_;  // per expert: this rank's slots
  const Range slots_;
  int32_t* const notes_;
};

}  // namespace jax_ep
