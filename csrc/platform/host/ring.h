// The GPU's ring of loads in flight. An entry is loaded when it is fetched and again when it is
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

  void fetch(int entry, const Bits128* from, int count, const Note& note) {
    entries_[entry] = {from, count, note};
    for (int i = 0; i < count; ++i) entries_[entry].early[i] = load_staged(from + i);
  }

  Note take(int entry, Bits128* loaded) const {
    const Entry& own = entries_[entry];
    for (int i = 0; i < kRingUnits; ++i) {
      // Half from either end: a source that changes in between gives a wrong result.
      loaded[i] = i < own.count && i % 2 ? load_staged(own.from + i) : own.early[i];
    }
    return own.note;
  }

 private:
  static constexpr int kDepth = 3;

  struct Entry {
    const Bits128* from;
    int count;
    Note note;
    Bits128 early[kRingUnits];
  };

  Entry entries_[kDepth];
};

}  // namespace jax_ep
