#include "csrc/kernels/schedule.h"

#include <stdexcept>
#include <string>

namespace jax_ep {
namespace {

// A Request, its word and, between nodes, its place.
constexpr int kRequestBytes = 8, kWordBytes = 4, kPlaceBytes = 2;
// A narrower strip would add signals and save no time.
constexpr int kLeastStrip = 2048;
// What aligning every region can cost.
constexpr int kAlignmentLoss = (kMaxArrays + 3) * kRegionAlignment;
// A step costs a network four operations, which a proxy thread sends in about the time that a card
// takes for these bytes. So a small call uses fewer channels.
constexpr int kLeastParcel = 80 << 10;
// A channel's part in a call is worth some 10 µs, in which it writes these bytes of zeros.
constexpr int kLeastTail = 256 << 10;
// The terms of a turn get one of so many parts of a stage.
constexpr int kTermParts = 3;

int slot_bytes(const HeapLayout& heap) {
  return kRequestBytes + kWordBytes + (heap.nodes > 1 ? kPlaceBytes : 0);
}

// How many channels should take part.
int channels_for(const HeapLayout& heap, const Shape& shape, const Demand& demand) {
  if (heap.nodes == 1) return heap.channels;
  const int64_t bytes = demand.token_bytes(1) + shape.slots * slot_bytes(heap);
  int64_t channels = shape.tokens * bytes / least<int64_t>(kLeastParcel, heap.stage_bytes);
  // Only channels that get the counts know the tail. A team on each SM is enough to write it.
  if (demand.reserved && shape.zero_tail) {
    const int64_t for_tail = shape.capacity * bytes / kLeastTail;
    channels = most(channels, least<int64_t>(for_tail, heap.blocks()));
  }
  return most<int64_t>(1, least<int64_t>(channels, heap.channels));
}

// PCIe's two directions are both busy only between a call's first writes and its last reads. So the
// steps of a device are together just large enough to keep the link's queues full.
int64_t host_step_bytes(const Comm& comm) {
  constexpr int64_t kInFlight = 4 << 20;
  return kInFlight / (comm.local_ranks * comm.layout.channels);
}

}  // namespace

int64_t token_step_bytes(const Comm& comm, const Shape& shape) {
  const HeapLayout& heap = comm.layout;
  // A network wants as few messages as can be.
  if (heap.nodes > 1) return heap.stage_bytes;
  if (comm.through_host) return host_step_bytes(comm);
  // Between GPUs, a step's fence, signal and routes take some 5 µs, in which a team would pull
  // 50 KB. So it should pull twenty times that, and several ranks pull each token.
  constexpr int64_t kPulled = 1 << 20;
  if (comm.local_ranks < heap.ranks) return kPulled / least(shape.slots, heap.ranks);
  // On one GPU, the stages should together stay in its L2; but a step must still pay for its
  // signals.
  constexpr int64_t kCached = 24 << 20, kLeast = 32 << 10, kLeastMoved = 96 << 10;
  const int64_t cached = kCached / (comm.local_ranks * heap.channels * kStages);
  return most(cached, most(kLeast, kLeastMoved / (shape.slots + 1)));
}

int64_t reply_step_bytes(const Comm& comm, const Shape& shape) {
  if (!comm.through_host) return comm.layout.stage_bytes;
  // A token has room for a reply in each slot, but gets at most one from each peer. Its routes
  // cross the link before they do, so a step has twice the waits to pay for.
  const int replies = most(1, least(shape.slots, comm.layout.ranks - 1));
  return 2 * host_step_bytes(comm) * shape.slots / replies;
}

int max_slots(const HeapLayout& heap) {
  // The narrowest tiles: 512 FP8 columns with their scales, and 16 bytes of each other array.
  constexpr int kFixed = kAlignmentLoss + 4 * kMaxInlineExperts + 512 + 16 * kMaxArrays;
  // A reply, or per-slot values.
  const int per_slot = most(heap.nodes > 1 ? 16 * kTermParts : 16, 4 * kMaxArrays);
  return least<int64_t>(kMaxRequests, (heap.stage_bytes - kFixed) / (slot_bytes(heap) + per_slot));
}

Schedule Schedule::of(const HeapLayout& heap, const Shape& shape, const Demand& demand) {
  if (shape.slots < 1 || shape.slots > max_slots(heap)) {
    throw std::invalid_argument("expected K from 1 to " + std::to_string(max_slots(heap)) +
                                ", found " + std::to_string(shape.slots) +
                                ". Use a larger heap_bytes.");
  }
  const int64_t room = heap.stage_bytes - kAlignmentLoss - demand.reserved;
  const int64_t requests = shape.slots * slot_bytes(heap);
  const auto least_room = [&](int tiles) {
    return demand.token_bytes(tiles) * most(1, demand.terms * kTermParts);
  };
  int passes = most<int64_t>(1, least_room(1) / room);
  while (requests + least_room(passes) > room) passes += 1 + passes / 8;
  const int channels = channels_for(heap, shape, demand);
  const int shares = most(1, least(channels, shape.tokens));
  const int strips = passes > 1 || heap.nodes > 1
                         ? 1
                         : most(1, least(channels / shares, demand.row_bytes / kLeastStrip));
  const int64_t terms = demand.terms * demand.token_bytes(passes);
  const int64_t turn_limit = terms ? room / kTermParts / terms : kMaxRequests;
  const int64_t fitting =
      least(room - turn_limit * terms, demand.step_bytes) / (requests + demand.token_bytes(passes));
  const int limit = most<int64_t>(1, least<int64_t>(fitting, kMaxRequests / shape.slots));
  const int share = ceil_div(shape.tokens, shares), chunks = most(1, ceil_div(share, limit));
  const int chunk_tokens = ceil_div(share, chunks);
  const int turns = most<int64_t>(1, ceil_div<int64_t>(chunk_tokens, turn_limit));
  return {.tokens = shape.tokens,
          .channels = demand.reserved ? channels : shares * strips,
          .shares = Divisor(shares),
          .chunks = Divisor(chunks),
          .passes = Divisor(passes),
          .strips = Divisor(strips),
          .chunk_tokens = chunk_tokens,
          .turns = turns,
          .turn_tokens = ceil_div(chunk_tokens, turns)};
}

Regions::Regions(const HeapLayout& heap, const Schedule& schedule, const Shape& shape, bool joined)
    : slots_(schedule.chunk_tokens * shape.slots),
      items_(joined ? schedule.chunk_tokens : slots_),
      between_nodes_(heap.nodes > 1) {
  packing_.item_slots = joined ? shape.slots : 1;
  take_field(packing_.item_slots * kRequestBytes);
  take_field(packing_.item_slots * kWordBytes);
}

int Regions::take(int64_t bytes) {
  const int offset = next_;
  next_ += round_up<int64_t>(bytes, kRegionAlignment);
  // Until the payload or the replies, all goes into a parcel.
  if (!sealed_) packing_.freight.head = next_;
  return offset;
}

int Regions::take_field(int bytes) {
  const int offset = take(int64_t{items_} * bytes);
  packing_.fields[packing_.count++] = {offset, bytes};
  return offset;
}

int Regions::take_payload(int bytes) {
  const int offset = take_field(bytes);
  packing_.freight.head = offset;
  packing_.freight.item = bytes;
  sealed_ = true;
  return offset;
}

int Regions::take_replies(int bytes) {
  sealed_ = true;
  if (between_nodes_) packing_.places = take(slots_ * kPlaceBytes);
  packing_.freight.reply_item = bytes;
  return packing_.freight.reply = take(int64_t{items_} * bytes);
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
