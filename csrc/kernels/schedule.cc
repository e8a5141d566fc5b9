#include "csrc/kernels/schedule.h"

#include <stdexcept>
#include <string>

namespace jax_ep {
namespace {

// A Request and its word.
constexpr int kRequestBytes = 8, kWordBytes = 4;
// A narrower strip would add signals and save no time.
constexpr int kLeastStrip = 2048;
// What aligning every region can cost.
constexpr int kAlignmentLoss = (kMaxArrays + 3) * kRegionAlignment;

}  // namespace

int max_slots(const HeapLayout& heap) {
  // The narrowest tiles: 512 FP8 columns with their scales, and 16 bytes of each other array.
  constexpr int kFixed = kAlignmentLoss + 4 * kMaxInlineExperts + 512 + 16 * kMaxArrays;
  // A reply, per-slot values, or a dot product from each node.
  const int per_slot = kRequestBytes + kWordBytes + most(16, 4 * most(kMaxArrays, heap.nodes));
  return least<int64_t>(kMaxRequests, (heap.stage_bytes - kFixed) / per_slot);
}

Schedule Schedule::of(const HeapLayout& heap, const Shape& shape, const Demand& demand) {
  if (shape.slots < 1 || shape.slots > max_slots(heap)) {
    throw std::invalid_argument("expected K from 1 to " + std::to_string(max_slots(heap)) +
                                ", found " + std::to_string(shape.slots) +
                                ". Use a larger heap_bytes.");
  }
  const int64_t room = heap.stage_bytes - kAlignmentLoss - demand.reserved;
  const int64_t requests = shape.slots * (kRequestBytes + kWordBytes);
  int passes = most<int64_t>(1, demand.token_bytes(1) / room);
  while (requests + demand.token_bytes(passes) > room) passes += 1 + passes / 8;
  const int shares = most(1, least(heap.channels, shape.tokens));
  const int strips =
      passes > 1 ? 1 : most(1, least(heap.channels / shares, demand.row_bytes / kLeastStrip));
  const int64_t fitting = least(room, demand.step_bytes) / (requests + demand.token_bytes(passes));
  const int limit = most<int64_t>(1, least<int64_t>(fitting, kMaxRequests / shape.slots));
  const int share = ceil_div(shape.tokens, shares), chunks = most(1, ceil_div(share, limit));
  return {.tokens = shape.tokens,
          .channels = demand.reserved ? heap.channels : shares * strips,
          .shares = Divisor(shares),
          .chunks = Divisor(chunks),
          .passes = Divisor(passes),
          .strips = Divisor(strips),
          .chunk_tokens = ceil_div(share, chunks)};
}

Regions::Regions(const Schedule& schedule, const Shape& shape) {
  const int slots = schedule.chunk_tokens * shape.slots;
  take(slots * kRequestBytes);
  words_ = take(slots * kWordBytes);
}

int Regions::take(int64_t bytes) {
  const int offset = next_;
  next_ += round_up<int64_t>(bytes, kRegionAlignment);
  return offset;
}

Signature signature_of(Op op, const Shape& shape, int hidden, DType dtype, uint32_t options) {
  Signature s{};
  s.field[kOp] = uint32_t(op);
  s.field[kTokens] = shape.tokens;
  s.field[kSlots] = shape.slots;
  s.field[kHidden] = hidden;
  s.field[kDType] = uint32_t(dtype);
  s.field[kExperts] = shape.experts;
  s.field[kAlignment] = shape.alignment;
  s.field[kCapacity] = shape.capacity;
  s.field[kOptions] = options | (shape.zero_tail ? kZeroTail : 0u);
  s.field[kSite] = shape.site;
  return s;
}

}  // namespace jax_ep
