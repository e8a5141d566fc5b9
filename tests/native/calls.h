// Calls, with all ranks' inputs and the outputs that they must give. Values are small integers, so
// every sum and cast is exact and outputs are compared byte for byte.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/native/routing.h"

namespace jax_ep::test {

using Bytes = std::vector<uint8_t>;
using PerRank = std::vector<Bytes>;

struct Output {
  std::string name;
  size_t bytes;       // per rank
  PerRank expected;   // a prefix, if the rest is unspecified
  uint8_t must_fill;  // every byte, after a fault
};

// One device's arrays, in the order of Call's.
struct Buffers {
  std::vector<Bytes> inputs, outputs;
  Routes routes;
};

struct Call {
  std::string name;
  Shape shape;
  int plan;       // the name of the one that it makes or follows
  bool planning;  // if so, its first three outputs are the routes
  std::vector<PerRank> inputs;
  std::vector<Output> outputs;
  std::function<void(const Comm&, const Shape&, Buffers&)> launch;
};

struct Payload {
  DType dtype;
  int hidden;
};

struct DispatchOptions {
  bool planning;
  bool quantize, dequantize, powers_of_two;
  int more_arrays;
};

Call plan_call(const Routing&, Random&);
Call dispatch_call(const Routing&, Payload, DispatchOptions, Random&);
Call combine_call(const Routing&, Payload, bool weighted, bool precise, Random&);
Call backward_call(const Routing&, Payload, bool with_rows, bool with_dots, Random&);

}  // namespace jax_ep::test
