// Each ends the process if it finds something wrong.
#pragma once

#include <cstdint>
#include <vector>

namespace jax_ep::test {

struct Setup {
  int ranks;
  int local_ranks;
  int channels;
  int stage_bytes;              // see Device
  std::vector<int> nodes = {};  // as in GroupConfig
};

void random_sequence(const Setup& setup, uint32_t seed);

void rank_stops(int calls_made, const std::vector<int>& nodes, uint32_t seed);
void ranks_disagree(uint32_t seed);
void damaged_plan(uint32_t seed);
void two_calls_at_once(int channels, uint32_t seed);
void launch_after_close(uint32_t seed);

}  // namespace jax_ep::test
