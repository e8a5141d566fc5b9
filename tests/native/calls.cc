#include "tests/native/calls.h"

#include <algorithm>

#include "tests/native/values.h"

namespace jax_ep::test {
namespace {

using Words = std::vector<int32_t>;
using Rank = Routing::Rank;

template <class T>
T* data(Bytes& bytes) {
  return reinterpret_cast<T*>(bytes.data());
}

template <class F>
PerRank per_rank(const Routing& routing, F f) {
  PerRank arrays;
  for (const Rank& rank : routing.ranks) {
    const auto& items = f(rank);
    const auto* begin = reinterpret_cast<const uint8_t*>(items.data());
    arrays.emplace_back(begin, begin + items.size() * sizeof(items[0]));
  }
  return arrays;
}

Output output(const std::string& name, const PerRank& expected, uint8_t must_fill = 0xff) {
  return {name, expected[0].size(), expected, must_fill};
}

Output rows_output(const Routing& routing, const Values& rows, DType dtype) {
  Output out = output("rows", rows.as(dtype));
  for (int rank = 0; !routing.shape.zero_tail && rank < rows.ranks; ++rank) {
    out.expected[rank].resize(routing.ranks[rank].starts.back() * rows.width * bytes_of(dtype));
  }
  return out;
}

Call start(const std::string& op, const Routing& routing, int hidden) {
  const Shape& shape = routing.shape;
  const std::string name = op + " T=" + std::to_string(shape.tokens) +
                           " K=" + std::to_string(shape.slots) + " H=" + std::to_string(hidden);
  return {.name = name, .shape = shape, .plan = routing.name};
}

void add_planning(Call& call, const Routing& routing) {
  const auto field = [&](Words Rank::* member) {
    return per_rank(routing, [&](const Rank& rank) { return rank.*member; });
  };
  const auto index = [&](const Rank& rank) { return Words{int(&rank - routing.ranks.data())}; };
  const auto dropped = [](const Rank& rank) { return Words{rank.dropped}; };
  const auto kept = [](const Rank& rank) {
    Bytes flags;
    for (const int row : rank.rows) flags.push_back(row >= 0);
    return flags;
  };
  const auto bounds = [](const Rank& rank) {
    Words words = rank.starts;
    words.insert(words.end(), rank.counts.begin(), rank.counts.end());
    return words;
  };
  call.planning = true;
  call.inputs = {field(&Rank::ids), per_rank(routing, index)};
  call.outputs = {output("routes.ranks", field(&Rank::ranks)),
                  output("routes.rows", field(&Rank::rows)),
                  {"bounds", 4u * call.shape.bounds_size(), per_rank(routing, bounds), 0},
                  output("counts", field(&Rank::counts), 0),
                  output("sizes", field(&Rank::sizes), 0),
                  output("kept", per_rank(routing, kept), 0),
                  output("dropped", per_rank(routing, dropped), 0)};
}

PlanCall planning_of(Buffers& b) {
  return {.ids = data<int32_t>(b.inputs[0]),
          .rank = data<int32_t>(b.inputs[1]),
          .counts = data<int32_t>(b.outputs[3]),
          .sizes = data<int32_t>(b.outputs[4]),
          .kept = data<bool>(b.outputs[5]),
          .dropped = data<int32_t>(b.outputs[6]),
          .routes = b.routes};
}

Values dispatched(const Routing& routing, const Values& from, bool per_slot = false) {
  Values rows(routing, routing.shape.capacity, from.width, 0);
  routing.each_route([&](int owner, int slot, int server, int row) {
    std::copy_n(from.row(owner, per_slot ? slot : slot / routing.shape.slots), from.width,
                rows.row(server, row));
  });
  return rows;
}

// Tokens, and their e4m3 values and scales.
struct Fp8 {
  Values tokens, values, scales;
};

// A block's largest value is 448, or 384 where the scale is to be rounded up to a power of two.
Fp8 draw_fp8(const Routing& routing, int hidden, bool powers_of_two, Random& random) {
  const int tokens = routing.shape.tokens, largest = powers_of_two ? 6 : 7;
  Fp8 x{Values(routing, tokens, hidden, 0), Values(routing, tokens, hidden, 0),
        Values(routing, tokens, ceil_div(hidden, kScaleBlock), 0)};
  for (float& scale : x.scales.all) scale = random.pick({0x1p-8f, 0x1p-6f, 0x1p-3f});
  for (size_t i = 0; i < x.values.all.size(); ++i) {
    const int token = i / hidden, h = i % hidden;
    x.values.all[i] = 64 * (h % kScaleBlock == 0 ? largest : random.between(-largest, largest));
    x.tokens.all[i] = x.values.all[i] * x.scales.row(0, token)[h / kScaleBlock];
  }
  return x;
}

// Rows that no slot fills and weights of slots without a row are NaN, as they must not be read.
Values draw_rows(const Routing& routing, int hidden, Random& random) {
  Values rows(routing, routing.shape.capacity, hidden, NAN);
  routing.each_route([&](int, int, int server, int row) {
    std::generate_n(rows.row(server, row), hidden, [&] { return random.between(-15, 15); });
  });
  return rows;
}

Values draw_weights(const Routing& routing, Random& random) {
  Values weights(routing, routing.shape.all_slots(), 1, NAN);
  routing.each_route(
      [&](int owner, int slot, int, int) { *weights.row(owner, slot) = random.between(-3, 3); });
  return weights;
}

}  // namespace

Call plan_call(const Routing& routing, Random& random) {
  Call call = start("plan", routing, 0);
  add_planning(call, routing);
  const int segments = random.between(1, 5);
  call.launch = [=](const Comm& comm, const Shape& shape, Buffers& b) {
    const int words = (3 + segments) * comm.layout.ranks * shape.local_experts;
    Words scratch(comm.local_ranks * words, 0x5a5a5a5a);
    plan(comm, shape, planning_of(b), scratch.data(), words, nullptr);
  };
  return call;
}

Call dispatch_call(const Routing& routing, Payload payload, DispatchOptions options,
                   Random& random) {
  Call call = start(options.planning ? "plan_and_dispatch" : "dispatch", routing, payload.hidden);
  if (options.planning) add_planning(call, routing);
  const int first_input = call.inputs.size(), first_output = call.outputs.size();
  const auto send = [&](const Values& x, DType dtype) { call.inputs.push_back(x.as(dtype)); };
  const auto expect = [&](const Values& x, DType dtype, bool per_slot = false) {
    call.outputs.push_back(rows_output(routing, dispatched(routing, x, per_slot), dtype));
  };
  DispatchCall form{};
  const auto add_array = [&](DType dtype, int width, bool per_slot) {
    const int rows = per_slot ? call.shape.all_slots() : call.shape.tokens;
    const Values x = Values::draw(routing, rows, width, dtype == DType::kE4M3 ? 15 : 255, random);
    form.arrays[form.count++] = {nullptr, nullptr, dtype, width, per_slot};
    send(x, dtype);
    expect(x, dtype, per_slot);
  };
  if (options.quantize || options.dequantize) {
    const Fp8 x = draw_fp8(routing, payload.hidden, options.powers_of_two, random);
    form.cast = {.quantize = options.quantize,
                 .dequantize = options.dequantize,
                 .dtype = payload.dtype,
                 .powers_of_two = options.powers_of_two};
    form.arrays[form.count++] = {nullptr, nullptr, DType::kE4M3, x.values.width, false};
    form.arrays[form.count++] = {nullptr, nullptr, DType::kF32, x.scales.width, false};
    if (options.quantize) {
      send(x.tokens, payload.dtype);
    } else {
      send(x.values, DType::kE4M3);
      send(x.scales, DType::kF32);
    }
    if (options.dequantize) {
      expect(x.tokens, payload.dtype);
    } else {
      expect(x.values, DType::kE4M3);
      expect(x.scales, DType::kF32);
    }
  } else {
    add_array(payload.dtype, payload.hidden, false);
  }
  for (int i = 0; i < options.more_arrays; ++i) {
    const bool per_slot = random.one_in(2);
    const DType dtype = random.pick({DType::kBF16, DType::kF32, DType::kE4M3});
    add_array(dtype, per_slot ? 1 : random.pick({1, 3, 16, 50}), per_slot);
  }
  call.launch = [=](const Comm& comm, const Shape& shape, Buffers& b) {
    DispatchCall filled = form;
    int in = first_input, out = first_output;
    if (options.quantize) filled.cast.from = b.inputs[in++].data();
    if (options.dequantize) filled.cast.to = b.outputs[out++].data();
    for (int p = 0; p < filled.count; ++p) {
      if (p >= 2 || !options.quantize) filled.arrays[p].from = b.inputs[in++].data();
      if (p >= 2 || !options.dequantize) filled.arrays[p].to = b.outputs[out++].data();
    }
    if (options.planning) {
      plan_and_dispatch(comm, shape, planning_of(b), filled, nullptr);
    } else {
      dispatch(comm, shape, b.routes, filled, nullptr);
    }
  };
  return call;
}

Call combine_call(const Routing& routing, Payload payload, bool weighted, bool precise,
                  Random& random) {
  Call call = start(precise ? "precise combine" : "combine", routing, payload.hidden);
  const Values rows = draw_rows(routing, payload.hidden, random);
  const Values weights = draw_weights(routing, random);
  Values out(routing, call.shape.tokens, payload.hidden, 0);
  routing.each_route([&](int owner, int slot, int server, int row) {
    const float weight = weighted ? *weights.row(owner, slot) : 1;
    const float* from = rows.row(server, row);
    float* to = out.row(owner, slot / call.shape.slots);
    for (int h = 0; h < payload.hidden; ++h) to[h] += weight * from[h];
  });
  call.inputs = {rows.as(payload.dtype), weights.as(DType::kF32)};
  call.outputs = {output("out", out.as(payload.dtype))};
  call.launch = [=](const Comm& comm, const Shape& shape, Buffers& b) {
    combine(comm, shape, b.routes,
            {.rows = b.inputs[0].data(),
             .weights = weighted ? data<float>(b.inputs[1]) : nullptr,
             .out = b.outputs[0].data(),
             .dtype = payload.dtype,
             .hidden = payload.hidden,
             .weighted = weighted,
             .precise = precise},
            nullptr);
  };
  return call;
}

Call backward_call(const Routing& routing, Payload payload, bool with_rows, bool with_dots,
                   Random& random) {
  Call call = start("backward", routing, payload.hidden);
  const Values x = Values::draw(routing, call.shape.tokens, payload.hidden, 15, random);
  const Values rows = draw_rows(routing, payload.hidden, random);
  const Values weights = draw_weights(routing, random);
  Values scaled(routing, call.shape.capacity, payload.hidden, 0);
  Values dots(routing, call.shape.all_slots(), 1, 0);
  routing.each_route([&](int owner, int slot, int server, int row) {
    const float *token = x.row(owner, slot / call.shape.slots), *from = rows.row(server, row);
    float *to = scaled.row(server, row), weight = *weights.row(owner, slot), dot = 0;
    for (int h = 0; h < payload.hidden; ++h) {
      to[h] = weight * token[h];
      dot += token[h] * from[h];
    }
    *dots.row(owner, slot) = dot;
  });
  call.inputs = {x.as(payload.dtype), weights.as(DType::kF32), rows.as(payload.dtype)};
  if (with_rows) call.outputs.push_back(rows_output(routing, scaled, payload.dtype));
  if (with_dots) call.outputs.push_back(output("dots", dots.as(DType::kF32)));
  call.launch = [=](const Comm& comm, const Shape& shape, Buffers& b) {
    backward(comm, shape, b.routes,
             {.x = b.inputs[0].data(),
              .weights = with_rows ? data<float>(b.inputs[1]) : nullptr,
              .scaled = with_rows ? b.outputs.front().data() : nullptr,
              .rows = with_dots ? b.inputs[2].data() : nullptr,
              .dots = with_dots ? data<float>(b.outputs.back()) : nullptr,
              .dtype = payload.dtype,
              .hidden = payload.hidden,
              .with_rows = with_rows,
              .with_dots = with_dots},
             nullptr);
  };
  return call;
}

}  // namespace jax_ep::test
