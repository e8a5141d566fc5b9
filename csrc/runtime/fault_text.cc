#include "csrc/runtime/fault_text.h"

#include <iterator>

#include "csrc/protocol/signature.h"

namespace jax_ep {
namespace {

constexpr const char* kFieldNames[kFields] = {"the operation",
                                              "T (tokens)",
                                              "K (slots)",
                                              "H (hidden size)",
                                              "the dtype",
                                              "num_experts",
                                              "alignment",
                                              "capacity",
                                              "the options",
                                              "the arrays' shapes and dtypes (hashed)",
                                              "the call's place in the program",
                                              "the plan (its fingerprint)"};
constexpr const char* kOpNames[] = {"make_plan", "dispatch", "combine", "combine's gradient"};
constexpr const char* kDTypeNames[] = {"bfloat16", "float16", "float32", "int32", "float8_e4m3fn"};
// In the order of Option's bits.
constexpr const char* kOptionNames[] = {
    "zero_tail",       "weights",      "precise",  "row gradient",
    "weight gradient", "latency mode", "FP8 cast", "power-of-two scales",
    "FP8 cast back"};

std::string rank(uint32_t index) { return "rank " + std::to_string(index); }

std::string value(uint32_t field, uint32_t bits) {
  if (field == kOp && bits < std::size(kOpNames)) return kOpNames[bits];
  if (field == kDType && bits < std::size(kDTypeNames)) return kDTypeNames[bits];
  if (field != kOptions) return std::to_string(bits);
  std::string names;
  for (size_t bit = 0; bit < std::size(kOptionNames); ++bit) {
    if (bits >> bit & 1) names += (names.empty() ? "" : ", ") + std::string(kOptionNames[bit]);
  }
  return "{" + names + "}";
}

std::string late_ranks(const Fault& fault) {
  std::string names = rank(fault.peer);
  const uint64_t late = uint64_t{fault.theirs} << 32 | fault.ours;
  for (uint32_t peer = fault.peer + 1; peer < 64; ++peer) {
    if (late >> peer & 1) names += ", " + rank(peer);
  }
  return names;
}

std::string cause(const Fault& fault) {
  const std::string reporter = rank(fault.reporter);
  switch (fault.cause) {
    case kTimeout:
      return "timeout waiting for " + late_ranks(fault) + " (seen by " + reporter +
             "). It has died, skipped this call or is very late: read its log, or raise the "
             "group's timeout.";
    case kMismatch:
      return "ranks disagree on " + std::string(kFieldNames[fault.field]) + ": " + reporter +
             " has " + value(fault.field, fault.ours) + " and " + rank(fault.peer) + " has " +
             value(fault.field, fault.theirs) +
             ". All ranks must make the same calls, in the same order, with the same shapes.";
    case kBusy:
      return "two calls ran at once on " + reporter +
             ". Give each stream, or each thread that runs programs, a group of its own. Set "
             "xla_gpu_command_buffer_scheduling_mode in XLA_FLAGS, not in compiler_options.";
    case kBadPlan:
      return "the plan on " + reporter + " leads to row " + std::to_string(int32_t(fault.theirs)) +
             " of rank " + std::to_string(int32_t(fault.ours)) +
             ", which does not exist. Pass plans on unchanged.";
    case kWrongRank:
      return "the group's " + reporter + " ran as " + rank(fault.theirs) +
             ". Give shard_map the mesh that the group was made with.";
  }
  return "fault " + std::to_string(fault.cause) + " on " + reporter + ".";
}

}  // namespace

std::string describe(const Fault& fault) {
  return "jax_ep: " + cause(fault) +
         " The outputs of that call and all later ones are NaN; close this group and make a new "
         "one.";
}

}  // namespace jax_ep
