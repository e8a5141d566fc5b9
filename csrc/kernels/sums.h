// A combine's arithmetic: weighted sums of rows, in float32 and in slot order.
#pragma once

#include "csrc/kernels/formats.h"
#include "csrc/kernels/terms.h"

namespace jax_ep {

// The most bytes of a step's outputs for `sum_few`.
constexpr int kFewBytes = 8192;

struct alignas(16) Addend {
  char* target;  // where the sum goes, if this is its last term
  float weight;
  int units;
};

// Gives each job the weighted sum of its terms' rows, of `bytes` bytes. source(term) is a row's
// address, or null for none, and target(job) is the sum's. Only outputs bypass the stages.
template <bool kLean, bool kOutput, class Source, class Target>
EP_DEVICE void sum_terms(Team team, const Requests& requests, int jobs, DType dtype, int row_bytes,
                         int bytes, bool precise, Source source, Target target) {
  with_format<kLean>(dtype, row_bytes, [&]<class Format>(Format) {
    using Unit = typename Format::Unit;
    constexpr int kUnits = kTermUnits<Unit>;
    constexpr int kThreads = Format::kCount > 1 ? kWarpThreads : kFewThreads;
    float sums[kUnits][Format::kCount] = {};
    const auto each_sum = [&](auto f) {
      EP_UNROLL
      for (int i = 0; i < kUnits; ++i) {
        EP_UNROLL
        for (int c = 0; c < Format::kCount; ++c) sums[i][c] = f(i, c, sums[i][c]);
      }
    };
    const auto locate = [&](const Term& term) -> Located<Addend> {
      const char* from = source(term);
      char* to = target(term.job) + term.begin;
      return {!kOutput || from ? from + term.begin : nullptr,
              {term.is_last() ? to : nullptr, term.weight, term.units}};
    };
    const auto add = [&](const Addend& addend, auto piece, const Unit* units) {
      const float weight = addend.weight;
      if (kOutput && precise) {
        each_sum([&](int i, int c, float sum) {
          return multiply_then_add(weight, Format::get(units[i], c), sum);
        });
      } else {
        each_sum(
            [&](int i, int c, float sum) { return fmaf(weight, Format::get(units[i], c), sum); });
      }
      if (!addend.target) return;
      Unit* to = opaque(as<Unit>(addend.target) + piece.first);
      Unit made[kUnits];
      EP_UNROLL
      for (int i = 0; i < kUnits; ++i)
        made[i] = opaque(Format::make([&](int c) { return sums[i][c]; }));
      piece.each([&](int i, int u) {
        kOutput ? store_output(to + u, made[i]) : store_staged(to + u, made[i]);
      });
      each_sum([](int, int, float) { return 0.0f; });
    };
    for_each_term<Unit, kThreads>(team, requests, jobs, bytes / sizeof(Unit), locate, add);
  });
}

// The same outputs for a few tokens, where one warp's walk would keep all waiting. A thread takes a
// single unit, and has its terms in flight at once. source(request, slot) is as above.
template <class Source, class Target>
EP_DEVICE void sum_few(Team team, const Requests& requests, int tokens, int slots, unsigned units,
                       bool precise, Source source, Target target) {
  EP_NO_UNROLL
  for (unsigned i = team.thread(); i < tokens * units; i += kTeamThreads) {
    const int token = i / units, unit = i % units;
    float sums[LeanFormat::kCount] = {};
    EP_NO_UNROLL
    for (int first = 0; first < slots; first += kDepth) {
      Bits128 terms[kDepth] = {};
      float weights[kDepth] = {};
      Piece<kDepth>{0, first, slots}.each([&](int j, int) {
        const int slot = token * slots + first + j;
        const Request request = requests.requests[slot];
        if (!request.leads) return;
        terms[j] = load_staged(as<Bits128>(source(request, slot)) + unit);
        weights[j] = bit_cast<float>(requests.words[slot]);
      });
      const auto add = [&](auto multiply_add) {
        EP_UNROLL
        for (int n = 0; n < kDepth * LeanFormat::kCount; ++n) {
          const int j = n / LeanFormat::kCount, c = n % LeanFormat::kCount;
          sums[c] = multiply_add(weights[j], LeanFormat::get(terms[j], c), sums[c]);
        }
      };
      if (precise) {
        add([](float a, float b, float sum) { return multiply_then_add(a, b, sum); });
      } else {
        add([](float a, float b, float sum) { return fmaf(a, b, sum); });
      }
    }
    store_output(as<Bits128>(target(token)) + unit,
                 LeanFormat::make([&](int c) { return sums[c]; }));
  }
}

// Makes a job of one token's requests that lead, and returns how many they are.
EP_DEVICE int chain(Requests& shared, int token, int slots, Job& job) {
  int first = token * slots, count = 0;
  EP_NO_UNROLL
  for (int slot = (token + 1) * slots - 1; slot >= token * slots; --slot) {
    Request& request = shared.requests[slot];
    if (!request.leads) continue;
    request.next = count++ ? first - slot : 0;
    first = slot;
  }
  job = {uint16_t(first), uint16_t(first), uint16_t(token), 0};
  return count;
}

}  // namespace jax_ep
