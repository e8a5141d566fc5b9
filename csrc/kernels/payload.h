// The arrays of a dispatch: how the owner stages them, and how a server pulls each token once and
// stores it to every row that wants it.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "csrc/kernels/fp8.h"
#include "csrc/kernels/packing.h"

namespace jax_ep {

struct Payload {
  struct Part {
    const void* from;
    void* to;
    Tiling tiling;
    int offset, stride;  // in a stage, and from one token to the next there
    bool per_slot;
  };

  Part parts[kMaxArrays];
  int count;
  Cast cast;

  // Cuts the call into steps, and lays the arrays out in a stage, with `reserved` bytes of counts.
  Payload(const Comm& comm, const Shape& shape, const DispatchCall& call, int reserved, bool strips,
          RequestQueue& queue, int& counts_offset)
      : parts{}, count(call.count), cast(call.cast) {
    const auto staged_bytes = [&](const Part& part) {
      return part.per_slot ? int64_t{part.tiling.row} * shape.slots : part.tiling.tile;
    };
    const auto cut = [&](int tiles) {
      int64_t bytes = 0;
      for (int p = 0; p < count; ++p) {
        const Array& array = call.arrays[p];
        // Values and scales are cut at the same columns, so that 16 bytes of scales go together.
        const bool fp8 = cast.any();
        Tiling tiling = Tiling::of(array.width * bytes_of(array.dtype), tiles,
                                   fp8 && p == 0 ? 4 * kScaleBlock : 16);
        if (fp8 && p == 1 && tiles > 1) tiling.tile = parts[0].tiling.tile / kScaleBlock * 4;
        parts[p] = {array.from, array.to, tiling, 0, tiling.tile, array.per_slot};
        bytes += staged_bytes(parts[p]);
      }
      return bytes;
    };
    const Schedule schedule = Schedule::of(
        comm.layout, shape,
        {cut, token_step_bytes(comm, shape),
         strips ? call.arrays[0].width * bytes_of(call.arrays[0].dtype) : 0, reserved});
    cut(schedule.tiles());
    Regions regions(comm.layout, schedule, shape);
    counts_offset = regions.take(reserved);
    const std::span all(parts, count);
    int record = 0;
    for (Part& part : all) {
      if (part.per_slot) {
        part.offset = regions.take_field(staged_bytes(part));
      } else if (comm.layout.nodes == 1) {
        part.offset = regions.take_field(part.stride);
      } else {
        part.offset = std::exchange(record, record + part.stride);
      }
    }
    // Between nodes a token's arrays lie together, so that a parcel's tokens do.
    if (record > 0) {
      const int offset = regions.take_payload(record);
      for (Part& part : all) {
        if (!part.per_slot) part.offset += offset, part.stride = record;
      }
    }
    queue = {comm.layout, shape, schedule, regions};
  }

  static Signature signature(const Shape& shape, const DispatchCall& call, uint32_t options) {
    const Cast& cast = call.cast;
    options |= (cast.quantize ? kQuantize : 0u) | (cast.dequantize ? kDequantize : 0u) |
               (cast.powers_of_two ? kPowersOfTwo : 0u);
    const DType dtype = cast.any() ? cast.dtype : call.arrays[0].dtype;
    Signature s = signature_of(Op::kDispatch, shape, call.arrays[0].width, dtype, options);
    for (int p = 0; p < call.count; ++p) {
      const Array& array = call.arrays[p];
      s.field[kArrays] =
          mix(mix(s.field[kArrays], array.width), uint32_t(array.dtype) * 2 + array.per_slot);
    }
    return s;
  }

  // Whether `post` and `serve` may be kLean, and so have only the code for long rows of vectors.
  bool is_lean() const {
    const auto is_long = [](const Part& part) {
      return !part.per_slot && part.tiling.row % 16 == 0 && part.tiling.tile > kShortRow;
    };
    return !cast.any() && std::all_of(parts, parts + count, is_long);
  }

  // Given the routes, it writes the rank's own rows too, which then need not be served. That does
  // not go with a cast, which works on the stage.
  template <bool kLean = false>
  EP_DEVICE void post(const Channel& channel, const RequestQueue& queue, int step,
                      const Routes* routes) const {
    if (!kLean && cast.quantize) post_quantized(channel, queue, step);
    EP_NO_UNROLL
    for (int p = cast.quantize ? 2 : 0; p < count; ++p) {
      if (!kLean && parts[p].per_slot) {
        post_slots(channel, queue, step, parts[p], routes);
      } else {
        post_tokens<kLean>(channel, queue, step, parts[p], routes);
      }
    }
  }

  template <bool kLean = false>
  EP_DEVICE void serve(const Channel& channel, const RequestQueue& queue, const Requests& requests,
                       int step, int jobs) const {
    if (!kLean && cast.dequantize) serve_dequantized(channel, queue, requests, step, jobs);
    EP_NO_UNROLL
    for (int p = cast.dequantize ? 2 : 0; p < count; ++p) {
      if (!kLean && parts[p].per_slot) {
        serve_slots(channel, queue, requests, step, jobs, parts[p]);
      } else {
        serve_tokens<kLean>(channel, queue, requests, step, jobs, parts[p]);
      }
    }
  }

  // Calls f(array, row_bytes) for each output.
  template <class F>
  EP_DEVICE void each_output(F f) const {
    EP_NO_UNROLL
    for (int p = cast.dequantize ? 1 : 0; p < count; ++p) {
      const bool restored = cast.dequantize && p == 1;
      f(restored ? cast.to : parts[p].to, restored ? uncast_row_bytes() : parts[p].tiling.row);
    }
  }

 private:
  EP_DEVICE int hidden() const { return parts[0].tiling.row; }
  EP_DEVICE int uncast_row_bytes() const { return hidden() * bytes_of(cast.dtype); }

  EP_DEVICE StagedFp8 staged_fp8(char* stage) const {
    return {stage + parts[0].offset, stage + parts[1].offset, parts[0].stride, parts[1].stride};
  }

  template <bool kLean>
  EP_DEVICE static void post_tokens(const Channel& channel, const RequestQueue& queue, int step,
                                    const Part& part, const Routes* routes) {
    const Chunk chunk = queue.chunk(channel, step);
    const Tiling& tiling = part.tiling;
    const Range columns = tiling.columns(chunk.tile);
    const Matrix<const void> tokens(part.from, channel.local, queue.shape.tokens, tiling.row,
                                    columns.begin);
    const Matrix<void> rows(part.to, channel.local, queue.shape.capacity, tiling.row,
                            columns.begin);
    char* staged = channel.stage(channel.rank(), step) + part.offset;
    const auto copy = [&]<class Unit>(int token, auto piece, Unit) {
      const Unit* from = tokens.row<Unit>(chunk.tokens.begin + token) + piece.first;
      Unit units[kDepth] = {};
      piece.each([&](int i, int u) { units[i] = load_once(from + u); });
      const auto store = [&](int, int row) {
        Unit* to = rows.row<Unit>(row) + piece.first;
        piece.each([&](int i, int u) { store_output(to + u, units[i]); });
      };
      if (routes && !queue.keep_own(channel, *routes, chunk.tokens.begin + token, store)) return;
      Unit* to = as<Unit>(staged, token * part.stride) + piece.first;
      piece.each([&](int i, int u) { store_staged(to + u, units[i]); });
    };
    for_each_piece_to_copy<kLean>(channel.team, chunk.tokens.size, columns.size, tiling.row, copy);
  }

  template <bool kLean>
  EP_DEVICE static void serve_tokens(const Channel& channel, const RequestQueue& queue,
                                     const Requests& requests, int step, int jobs,
                                     const Part& part) {
    const Range columns = part.tiling.columns(queue.tile(channel, step));
    const Matrix<void> rows(part.to, channel.local, queue.shape.capacity, part.tiling.row,
                            columns.begin);
    const int64_t region = channel.stage_offset(step) + part.offset;
    const int stride = part.stride;
    const auto copy = [&]<class Unit>(int j, auto piece, Unit) {
      const Job job = requests.jobs[j];
      const Unit* from =
          as<Unit>(channel.heap_of(job.owner), region + job.token * stride) + piece.first;
      Unit units[kDepth] = {};
      piece.each([&](int i, int u) { units[i] = load_staged(from + u); });
      requests.each_row(job, [&](int row, uint32_t, int) {
        Unit* to = rows.row<Unit>(row) + piece.first;
        piece.each([&](int i, int u) { store_output(to + u, units[i]); });
      });
    };
    for_each_piece_to_copy<kLean>(channel.team, jobs, columns.size, part.tiling.row, copy);
  }

  // Per-slot values go with a chunk's first tile.
  EP_DEVICE static void post_slots(const Channel& channel, const RequestQueue& queue, int step,
                                   const Part& part, const Routes* routes) {
    const Chunk chunk = queue.chunk(channel, step);
    if (chunk.tile > 0) return;
    const int64_t first = queue.first_slot(channel, chunk);
    const Matrix rows(part.to, channel.local, queue.shape.capacity, part.tiling.row);
    with_unit(part.tiling.row, [&]<class Unit>(Unit) {
      const Unit* from = as<Unit>(part.from) + first;
      Unit* to = as<Unit>(channel.stage(channel.rank(), step), part.offset);
      for (int i = channel.team.thread(); i < chunk.tokens.size * queue.shape.slots;
           i += kTeamThreads) {
        if (!routes || routes->ranks[first + i] != channel.rank()) {
          store_staged(to + i, from[i]);
        } else if (const int row = routes->rows[first + i]; queue.has_row(row)) {
          *rows.row<Unit>(row) = from[i];
        }
      }
    });
  }

  EP_DEVICE static void serve_slots(const Channel& channel, const RequestQueue& queue,
                                    const Requests& requests, int step, int jobs,
                                    const Part& part) {
    if (queue.tile(channel, step) > 0) return;
    const Matrix rows(part.to, channel.local, queue.shape.capacity, part.tiling.row);
    with_unit(part.tiling.row, [&]<class Unit>(Unit) {
      for (int j = channel.team.thread(); j < jobs; j += kTeamThreads) {
        const Job job = requests.jobs[j];
        const Unit* from = as<Unit>(channel.stage(job.owner, step), part.offset) + job.slot;
        requests.each_row(
            job, [&](int row, uint32_t, int n) { *rows.row<Unit>(row) = load_staged(from + n); });
      }
    });
  }

  EP_DEVICE void post_quantized(const Channel& channel, const RequestQueue& queue, int step) const {
    const Chunk chunk = queue.chunk(channel, step);
    const Range columns = parts[0].tiling.columns(chunk.tile);
    Matrix tokens(cast.from, channel.local, queue.shape.tokens, uncast_row_bytes(),
                  columns.begin * bytes_of(cast.dtype));
    tokens.base = tokens.row<char>(chunk.tokens.begin);
    with_dtype<true>(cast.dtype, [&]<class Format>(Format) {
      quantize<Format>(channel.team, cast, tokens, chunk.tokens.size, columns.size,
                       hidden() % kRun == 0, staged_fp8(channel.stage(channel.rank(), step)));
    });
  }

  EP_DEVICE void serve_dequantized(const Channel& channel, const RequestQueue& queue,
                                   const Requests& requests, int step, int jobs) const {
    const Range columns = parts[0].tiling.columns(queue.tile(channel, step));
    const Matrix rows(cast.to, channel.local, queue.shape.capacity, uncast_row_bytes(),
                      columns.begin * bytes_of(cast.dtype));
    const bool whole = hidden() % kRun == 0;
    with_dtype<true>(cast.dtype, [&]<class Format>(Format) {
      constexpr int kRuns = 16 / Format::kBytes;
      const auto restore = [&](int j, Piece<kRuns, kWarpThreads> piece) {
        const Job job = requests.jobs[j];
        const StagedFp8 staged = staged_fp8(channel.stage(job.owner, step));
        Fp8Run values[kRuns] = {};
        float scales[kRuns] = {};
        piece.each([&](int i, int u) {
          values[i] = load_staged(staged.runs(job.token) + piece.first + u);
          scales[i] =
              load_staged(staged.scales_of(job.token) + unsigned(piece.first + u) / kRunsPerScale);
        });
        Run<Format> runs[kRuns] = {};
        piece.each([&](int i, int) { runs[i] = Run<Format>::dequantize(values[i], scales[i]); });
        const int left = columns.size - piece.first * kRun;
        requests.each_row(job, [&](int row, uint32_t, int) {
          auto* to = rows.row<typename Format::Element>(row) + piece.first * kRun;
          piece.each([&](int i, int u) { runs[i].store(to + u * kRun, left - u * kRun, whole); });
        });
      };
      for_each_piece<kRuns, kWarpThreads>(channel.team, jobs, ceil_div(columns.size, kRun),
                                          restore);
    });
  }
};

}  // namespace jax_ep
