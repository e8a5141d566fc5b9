// Spreading rows over a team. A piece is what a few threads load before they store any of it.
#pragma once

#include "csrc/kernels/calls.h"
#include "csrc/platform/platform.h"

namespace jax_ep {

constexpr int kTeamWarps = kTeamThreads / kWarpThreads;
// The units that a thread has in flight in its registers.
constexpr int kDepth = 8;
// The threads that share a piece of a short row. Fewer would split its 128-byte lines.
constexpr int kFewThreads = least(8, kWarpThreads);
constexpr int kShortRow = 16 * kDepth * kFewThreads;  // bytes, at most

EP_DEVICE int warp_of(Team team) { return team.thread() / kWarpThreads; }
EP_DEVICE int lane_of(Team team) { return team.thread() % kWarpThreads; }

// One thread's share of a piece: up to kUnits units, interleaved with those of kThreads threads.
template <int kUnits, int kThreads = 1>
struct Piece {
  int index;  // within the row
  int first, end;

  // Calls f(i, offset) for each unit, with constants: i below kUnits, and the offset from `first`.
  template <class F>
  EP_DEVICE void each(F f) const {
    EP_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      if (i * kThreads < end - first) f(i, i * kThreads);
    }
  }
};

// A thread's pieces of successive rows of `units` units, cut into equal pieces of a multiple of
// kGranule units per thread. If kThreads is a whole warp, its threads walk together.
template <int kUnits, int kThreads, int kGranule = 1>
class PieceWalk {
 public:
  EP_DEVICE PieceWalk(Team team, int units) : units_(units) {
    constexpr unsigned kCrews = kTeamThreads / kThreads;
    const unsigned sweeps = ceil_div<unsigned>(units, kThreads),
                   pieces = ceil_div<unsigned>(sweeps, kUnits);
    const unsigned thread = team.thread(), crew = thread / kThreads;
    pieces_ = pieces;
    span_ = round_up<unsigned>(ceil_div(sweeps, pieces), kGranule) * kThreads;
    lane_ = thread % kThreads;
    row_step_ = kCrews / pieces, index_step_ = kCrews % pieces;
    row_ = crew / pieces, index_ = crew % pieces;
  }

  EP_DEVICE int row() const { return row_; }
  EP_DEVICE int lane() const { return lane_; }

  EP_DEVICE Piece<kUnits, kThreads> piece() const {
    const int begin = index_ * span_;
    return {index_, begin + lane_, least(units_, begin + span_)};
  }

  EP_DEVICE void advance() {
    row_ += row_step_;
    index_ += index_step_;
    if (index_ >= pieces_) index_ -= pieces_, ++row_;
  }

 private:
  int units_, pieces_, span_, lane_, row_step_, index_step_;
  int row_, index_;
};

// Calls f(row, piece) along that walk, over `rows` rows.
template <int kUnits, int kThreads, int kGranule = 1, class F>
EP_DEVICE void for_each_piece(Team team, int rows, int units, F f) {
  if (units <= 0) return;
  for (PieceWalk<kUnits, kThreads, kGranule> walk(team, units); walk.row() < rows; walk.advance()) {
    f(walk.row(), walk.piece());
  }
}

// Calls f with a value of the widest type that divides rows of this many bytes.
template <class F>
EP_DEVICE void with_unit(int bytes, F f) {
  if (bytes % 16 == 0) {
    f(Bits128{});
  } else if (bytes % 4 == 0) {
    f(uint32_t{});
  } else if (bytes % 2 == 0) {
    f(uint16_t{});
  } else {
    f(uint8_t{});
  }
}

// Calls f(row, piece, Unit{}) to copy `bytes` of each of `rows` rows that are `row_bytes` long.
// With kLean, 16 must divide those.
template <bool kLean = false, class F>
EP_DEVICE void for_each_piece_to_copy(Team team, int rows, int bytes, int row_bytes, F f) {
  if (kLean || (row_bytes % 16 == 0 && bytes > kShortRow)) {
    return for_each_piece<kDepth, kWarpThreads>(
        team, rows, bytes / 16, [&](int row, auto piece) { f(row, piece, Bits128{}); });
  }
  with_unit(row_bytes, [&](auto unit) {
    for_each_piece<kDepth, kFewThreads>(team, rows, bytes / sizeof(unit),
                                        [&](int row, auto piece) { f(row, piece, unit); });
  });
}

template <class T>
EP_DEVICE T* as(void* address, int64_t offset = 0) {
  return reinterpret_cast<T*>(static_cast<char*>(address) + offset);
}

template <class T>
EP_DEVICE const T* as(const void* address, int64_t offset = 0) {
  return reinterpret_cast<const T*>(static_cast<const char*>(address) + offset);
}

// One rank's rows of an array, from some byte column on.
template <class Void>
struct Matrix {
  Void* base;
  int row_bytes;

  EP_DEVICE Matrix(Void* array, int local, int rows, int row_bytes, int column = 0)
      : base(as<char>(array, int64_t{local} * rows * row_bytes + column)), row_bytes(row_bytes) {}

  template <class Unit>
  EP_DEVICE auto* row(int index) const {
    return as<Unit>(base, int64_t{index} * row_bytes);
  }
};

// Every float dtype reads these bytes as NaN.
constexpr uint8_t kNaNByte = 0xff;

EP_DEVICE void fill(Team team, void* address, int64_t bytes, uint8_t value) {
  uint8_t* to = as<uint8_t>(address);
  const int64_t head = least<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % 16);
  const int64_t body = (bytes - head) / 16;
  const uint32_t word = value * 0x01010101u;
  EP_NO_UNROLL
  for (int64_t i = team.thread(); i < body; i += kTeamThreads) {
    store_output(as<Bits128>(to, head) + i, Bits128{{word, word, word, word}});
  }
  EP_NO_UNROLL
  for (int i = team.thread(); i < bytes - body * 16; i += kTeamThreads) {
    to[i < head ? i : i + body * 16] = value;
  }
}

EP_DEVICE void fill_rows(Team team, Matrix<void> rows, int begin, int count, uint8_t value) {
  fill(team, rows.row<char>(begin), int64_t{count} * rows.row_bytes, value);
}

}  // namespace jax_ep
