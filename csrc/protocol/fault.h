// Why a group failed. The first fault is kept, and ends every later wait and call.
#pragma once

#include "csrc/platform/base.h"

namespace jax_ep {

enum Cause : uint32_t {
  kNoFault,
  kTimeout,    // `peer` did not signal; `ours` and `theirs` mask any others, below 32 and 64
  kMismatch,   // signatures differ in `field`
  kBusy,       // two calls ran on one heap at once
  kBadPlan,    // a route leads to rank `ours`, row `theirs`, which does not exist
  kWrongRank,  // the program gave the reporter's device the axis index `theirs`
};

struct Fault {
  uint32_t cause;  // written last with release, read first with acquire
  uint32_t reporter;
  uint32_t peer;
  uint32_t field;
  uint32_t ours;
  uint32_t theirs;
};

}  // namespace jax_ep
