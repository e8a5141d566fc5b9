// Which rank of a node stands in for each rank outside it.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "csrc/platform/base.h"

namespace jax_ep {

class Nodes {
 public:
  // A node is named by its lowest rank. Nodes may differ in size, and their ranks may interleave.
  explicit Nodes(std::vector<int> node_of) : node_of_(std::move(node_of)) {}

  int of(int rank) const { return node_of_[rank]; }

  int count() const {
    return size_where([&](int r) { return of(r) == r; });
  }

  // The most ranks that any rank stands in for.
  int mirrors() const {
    int result = 0;
    for (int rank = 0; rank < ranks(); ++rank) {
      const int size = size_of(of(rank));
      result = most(result, ceil_div(ranks() - size, size));
    }
    return result;
  }

  // Nodes in the order of their names.
  int index(int node) const {
    return size_where([&](int r) { return of(r) == r && r < node; });
  }

  struct Forwarder {
    int rank;
    int mirror;  // from 1 on
  };

  // Outsiders are dealt to a node's ranks in turn. With equal nodes, that pairs ranks of the same
  // position, whose network cards usually share a switch.
  Forwarder forwarder(int owner, int node) const {
    const int position = size_where(
        [&](int r) { return of(r) != node && std::pair(of(r), r) < std::pair(of(owner), owner); });
    int rank = node;
    for (int skip = position % size_of(node); skip > 0; skip -= of(rank) == node) ++rank;
    return {rank, 1 + position / size_of(node)};
  }

 private:
  int ranks() const { return node_of_.size(); }
  int size_of(int node) const { return std::ranges::count(node_of_, node); }

  template <class F>
  int size_where(F f) const {
    int size = 0;
    for (int rank = 0; rank < ranks(); ++rank) size += f(rank);
    return size;
  }

  std::vector<int> node_of_;
};

}  // namespace jax_ep
