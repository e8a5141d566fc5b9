// The exchanges. Each enqueues a whole one, and neither allocates nor waits.
//
// Arrays are row-major and 16-byte aligned. Shapes below are one rank's; a device with several
// ranks has theirs one after another.
#pragma once

#include "csrc/protocol/heap.h"

namespace jax_ep {

// The most arrays in one dispatch.
constexpr int kMaxArrays = 6;
// The columns that share an FP8 scale.
constexpr int kScaleBlock = 128;

// What is static about a plan.
struct Shape {
  int tokens;  // T
  int slots;   // K
  int experts;
  int local_experts;  // L
  int capacity;
  int alignment;
  bool zero_tail;
  uint32_t site;

  EP_ANYWHERE int all_slots() const { return tokens * slots; }
  EP_ANYWHERE int bounds_size() const { return 2 * local_experts + 2; }
};

struct Routes {
  int32_t* ranks;   // [T, K]: the rank that holds each slot's row, or -1
  int32_t* rows;    // [T, K]: the row's index there, or -1
  int32_t* bounds;  // [2L + 2]: each group's start, the tail's, each group's count, a fingerprint
};

struct PlanCall {
  const int32_t* ids;   // [T, K]
  const int32_t* rank;  // []: unless null, the program's axis index, which must be the heap's rank
  int32_t* counts;      // [L]
  int32_t* sizes;       // [L]
  bool* kept;           // [T, K]
  int32_t* dropped;     // []
  Routes routes;
};

// [T, width] to [capacity, width]; or, per slot, [T, K] to [capacity].
struct Array {
  const void* from;
  void* to;
  DType dtype;
  int width;
  bool per_slot;
};

// With either cast, the first two arrays are e4m3 values and their float32 scales.
struct Cast {
  const void* from;  // if set, [T, H] is quantised in place of reading those two
  void* to;          // if set, [capacity, H] is dequantised in place of writing them
  bool quantize, dequantize;
  DType dtype;
  bool powers_of_two;

  EP_ANYWHERE bool any() const { return quantize || dequantize; }
};

struct DispatchCall {
  Array arrays[kMaxArrays];
  int count;
  Cast cast;
};

struct CombineCall {
  const void* rows;      // [capacity, H]
  const float* weights;  // [T, K], if weighted
  void* out;             // [T, H]
  DType dtype;
  int hidden;
  bool weighted, precise;
};

// The weighted combine's two gradients, or either one.
struct BackwardCall {
  const void* x;         // [T, H]
  const float* weights;  // [T, K], with_rows
  void* scaled;          // [capacity, H], with_rows: each row's token times its weight
  const void* rows;      // [capacity, H], with_dots
  float* dots;           // [T, K], with_dots: each slot's token times its row
  DType dtype;
  int hidden;
  bool with_rows, with_dots;
};

// `scratch` holds at least 4·R·L words per rank. More lets more warps count.
void plan(const Comm&, const Shape&, const PlanCall&, int32_t* scratch, int64_t words, Stream);
void dispatch(const Comm&, const Shape&, const Routes&, const DispatchCall&, Stream);
void combine(const Comm&, const Shape&, const Routes&, const CombineCall&, Stream);
void backward(const Comm&, const Shape&, const Routes&, const BackwardCall&, Stream);

// Both in one kernel, with the counts beside the first tokens. Every team ranks all T·K slots, so
// this pays for small T only.
void plan_and_dispatch(const Comm&, const Shape&, const PlanCall&, const DispatchCall&, Stream);
bool can_plan_in_dispatch(int ranks, int local_experts);

// Fails the group, as if one of the device's kernels had found the fault.
void report(const Comm&, const Fault&, Stream);

// The largest K that fits a stage in every call.
int max_slots(const HeapLayout&);

}  // namespace jax_ep
