// The FP8 casts. jax_ep/_common/quantization.py has the same arithmetic, and its error bound.
#pragma once

#include "csrc/kernels/formats.h"

namespace jax_ep {

// A thread casts a run of columns at a time: 8 bytes of e4m3.
constexpr int kRun = 8;
constexpr int kRunsPerScale = kScaleBlock / kRun;

struct alignas(8) Fp8Run {
  uint32_t word[2];
};

// A run in a wide format. With `whole`, rows hold whole runs, so they are aligned.
template <class Format>
struct Run {
  static constexpr int kUnits = kRun / Format::kCount;
  using Element = typename Format::Element;

  Bits128 units[kUnits];

  EP_DEVICE float get(int i) const {
    return Format::get(units[i / Format::kCount], i % Format::kCount);
  }

  // `left` columns remain in the row; those past its end read as zero.
  EP_DEVICE static Run load(const Element* from, int left, bool whole) {
    Run run{};
    if (whole && left > 0) {
      EP_UNROLL
      for (int u = 0; u < kUnits; ++u) run.units[u] = load_once(as<Bits128>(from) + u);
    } else if (!whole) {
      EP_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int bit = i * Format::kBytes * 8;
        if (i < left) run.units[bit / 128].word[bit / 32 % 4] |= uint32_t{from[i]} << bit % 32;
      }
    }
    return run;
  }

  EP_DEVICE void store(Element* to, int left, bool whole) const {
    if (whole) {
      EP_UNROLL
      for (int u = 0; u < kUnits; ++u) store_output(as<Bits128>(to) + u, units[u]);
    } else {
      EP_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int bit = i * Format::kBytes * 8;
        if (i < left) to[i] = units[bit / 128].word[bit / 32 % 4] >> bit % 32;
      }
    }
  }

  EP_DEVICE static Run dequantize(Fp8Run values, float scale) {
    float floats[kRun];
    EP_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      unpack_e4m3(values.word[i / 4] >> i % 4 * 8, floats[i], floats[i + 1]);
    }
    Run run;
    EP_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      run.units[u] = Format::make([&](int i) { return floats[u * Format::kCount + i] * scale; });
    }
    return run;
  }

  // The bits of the largest magnitude. NaN is larger than any.
  EP_DEVICE uint32_t largest() const {
    uint32_t bits = 0;
    EP_UNROLL
    for (int i = 0; i < kRun; ++i) bits = most(bits, bit_cast<uint32_t>(get(i)) & 0x7fffffffu);
    return bits;
  }

  EP_DEVICE Fp8Run quantize(float scale, float limit) const {
    const float inverse = 1.0f / scale;
    const auto scaled = [&](int i) { return fminf(fmaxf(get(i), -limit), limit) * inverse; };
    Fp8Run values{};
    EP_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      values.word[i / 4] |= uint32_t{pack_e4m3(scaled(i), scaled(i + 1))} << i % 4 * 8;
    }
    return values;
  }
};

// The scale that takes a block's largest magnitude to 448, or NaN if that is not finite.
EP_DEVICE float scale_of(uint32_t largest, bool power_of_two) {
  if (largest >= 0x7f800000u) return bit_cast<float>(0x7fc00000u);
  // The floor keeps the inverse finite for a block of zeros.
  const float scale = fmaxf(bit_cast<float>(largest) * (1.0f / 448), 0x1p-120f);
  return power_of_two ? bit_cast<float>((bit_cast<uint32_t>(scale) + 0x7fffffu) & ~0x7fffffu)
                      : scale;
}

// Under a power of two, larger magnitudes would round up to more than the dtype holds.
EP_DEVICE float limit_of(DType dtype, bool power_of_two) {
  return !power_of_two ? 0x1.fffffep127f : dtype == DType::kF16 ? 0x1.ep15f : 0x1.ep127f;
}

struct StagedFp8 {
  char* values;
  char* scales;
  int values_stride, scales_stride;

  EP_DEVICE Fp8Run* runs(int token) const { return as<Fp8Run>(values, token * values_stride); }
  EP_DEVICE float* scales_of(int token) const { return as<float>(scales, token * scales_stride); }
};

// Quantises `columns` columns of `count` tokens into a stage.
template <class Format>
EP_DEVICE void quantize(Team team, const Cast& cast, Matrix<const void> tokens, int count,
                        int columns, bool whole, const StagedFp8& staged) {
  // A block's runs are spread over this many threads, with the rest of them in each.
  constexpr int kThreads = least(kWarpThreads, kRunsPerScale), kOwn = kRunsPerScale / kThreads;
  constexpr int kRuns = kOwn * 16 / Format::kBytes;
  const float limit = limit_of(cast.dtype, cast.powers_of_two);
  const int runs = ceil_div(columns, kRun);
  for_each_piece<kRuns, kWarpThreads, kOwn>(
      team, count, runs, [&](int token, Piece<kRuns, kWarpThreads> piece) {
        const auto* from = tokens.row<typename Format::Element>(token);
        Run<Format> loaded[kRuns];
        EP_UNROLL
        for (int i = 0; i < kRuns; ++i) {
          const int run = piece.first + i * kWarpThreads;
          const int left = run < piece.end ? columns - run * kRun : 0;
          loaded[i] = Run<Format>::load(from + run * kRun, left, whole);
        }
        EP_UNROLL
        for (int first = 0; first < kRuns; first += kOwn) {
          uint32_t largest = 0;
          EP_UNROLL
          for (int i = first; i < first + kOwn; ++i) largest = most(largest, loaded[i].largest());
          const float scale = scale_of(warp_max<kThreads>(largest), cast.powers_of_two);
          EP_UNROLL
          for (int i = first; i < first + kOwn; ++i) {
            const int run = piece.first + i * kWarpThreads;
            if (run >= piece.end) continue;
            store_staged(staged.runs(token) + run, loaded[i].quantize(scale, limit));
            if (run % kRunsPerScale == 0)
              store_staged(staged.scales_of(token) + run / kRunsPerScale, scale);
          }
        }
      });
}

}  // namespace jax_ep
