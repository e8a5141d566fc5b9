// The GPU's ring of loads in flight. A slot is loaded when it is fetched and again when it is
// taken, so ThreadSanitizer sees both ends of the time in which a GPU may read the source.
#pragma once

#include "csrc/platform/host/memory.h"
#include "csrc/platform/host/team.h"

namespace jax_ep {

template <class Note>
class Ring {
 public:
  explicit Ring(Team) {}

  int depth() const { return kDepth; }

  void fetch(int slot, const Bits128* from, int count, const Note& note) {
    slots_[slot] = {from, count, note};
    for (int i = 0; i < count; ++i) slots_[slot].early[i] = load_staged(from + i);
  }

  Note take(int slot, Bits128* loaded) const {
    const Slot& own = slots_[slot];
    for (int i = 0; i < kRingUnits; ++i) {
      // Half from either end: a source that changes in between gives a wrong result.
      loaded[i] = i < own.count && i % 2 ? load_staged(own.from + i) : own.early[i];
    }
    return own.note;
  }

 private:
  static constexpr int kDepth = 3;

  struct Slot {
    const Bits128* from;
    int count;
    Note note;
    Bits128 early[kRingUnits];
  };

  Slot slots_[kDepth];
};

}  // namespace jax_ep
