// How a call is cut into steps. It follows from static shapes alone, so all ranks cut alike.
#pragma once

#include <functional>

#include "csrc/kernels/calls.h"
#include "csrc/kernels/divisor.h"

namespace jax_ep {

// The most slots in a chunk, and the most that a team looks through at a time.
constexpr int kMaxRequests = 1024;
// The most experts whose counts travel with tokens.
constexpr int kMaxInlineExperts = 1024;
constexpr int kRegionAlignment = 128;

// The bytes of tokens in a step. Each is read by several ranks, so the stages of a device should
// together stay in its L2; but a step must also move enough to pay for its signals.
inline int64_t token_step_bytes(const Comm& comm, const Shape& shape) {
  constexpr int64_t kCached = 24 << 20, kLeast = 32 << 10, kLeastMoved = 96 << 10;
  const int64_t cached = kCached / (comm.local_ranks * comm.layout.channels * kStages);
  return most(cached, most(kLeast, kLeastMoved / (shape.slots + 1)));
}

struct Range {
  int begin;
  int size;

  // One of `parts` nearly equal parts.
  EP_ANYWHERE Range part(int index, const Divisor& parts) const {
    const int base = size / parts, rest = size % parts;
    return {begin + index * base + least(index, rest), base + (index < rest)};
  }

  EP_ANYWHERE bool contains(int i) const { return begin <= i && i < begin + size; }
};

// What one step moves: a range of the owner's tokens, and one tile of their columns.
struct Chunk {
  Range tokens;
  int tile;
};

// A row cut into tiles, in bytes.
struct Tiling {
  int row;
  int tile;  // also the distance between staged rows

  static Tiling of(int row, int tiles, int granule = 16) {
    return {row, tiles == 1 ? round_up(row, 16) : round_up(ceil_div(row, tiles), granule)};
  }

  EP_ANYWHERE Range columns(int index) const {
    const int begin = least<int64_t>(int64_t{index} * tile, row);
    return {begin, least(tile, row - begin)};
  }
};

// What an op needs of its schedule.
struct Demand {
  // What one token takes of a stage, besides its requests, when rows are cut into so many tiles.
  std::function<int64_t(int)> token_bytes;
  int64_t step_bytes;  // the most that a step should stage
  int row_bytes = 0;   // if set, channels may share a token, each with a tile of this row
  int reserved = 0;    // bytes for counts; with any, channels take part even without tokens
};

// Tokens are dealt to channels in shares, and a share is cut into chunks. Rows are cut into tiles
// for one of two reasons: a token would overflow a stage, so it takes several passes; or there are
// too few tokens for the channels, so each takes a strip of one.
struct Schedule {
  int tokens;
  int channels;  // that take part
  Divisor shares, chunks, passes, strips;
  int chunk_tokens;  // at most

  static Schedule of(const HeapLayout& heap, const Shape& shape, const Demand& demand);

  EP_ANYWHERE int tiles() const { return passes.value() * strips.value(); }

  EP_ANYWHERE int steps(int channel) const {
    return channel < channels ? chunks.value() * passes.value() : 0;
  }

  EP_ANYWHERE Range share(int channel) const {
    const int index = channel / strips;
    return index < shares.value() ? Range{0, tokens}.part(index, shares) : Range{0, 0};
  }

  EP_ANYWHERE int tile(int channel, int step) const { return step % passes + channel % strips; }

  EP_ANYWHERE Chunk chunk(int channel, int step) const {
    return {share(channel).part(step / passes, chunks), tile(channel, step)};
  }
};

// Hands out a stage's regions. Requests come first, then a word for each.
class Regions {
 public:
  Regions(const Schedule& schedule, const Shape& shape);
  int words() const { return words_; }
  int take(int64_t bytes);
  int end() const { return next_; }

 private:
  int next_ = 0;
  int words_;
};

Signature signature_of(Op op, const Shape& shape, int hidden, DType dtype, uint32_t options);

}  // namespace jax_ep
