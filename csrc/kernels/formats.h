// Rows as floats. A wide unit is 16 bytes; rows that it does not divide go element by element.
#pragma once

#include <type_traits>

#include "csrc/kernels/pieces.h"

namespace jax_ep {

template <DType kDType, bool kWide>
struct Format {
  static constexpr int kBytes = bytes_of(kDType);
  static constexpr int kCount = kWide ? 16 / kBytes : 1;
  using Element = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
  using Unit = std::conditional_t<kWide, Bits128, Element>;

  EP_DEVICE static float get(const Unit& unit, int i) {
    uint32_t word;
    if constexpr (kWide) {
      word = unit.word[i * kBytes / 4];
    } else {
      word = unit;
    }
    if constexpr (kDType == DType::kBF16) {
      return bit_cast<float>(i % 2 ? word & 0xffff0000u : word << 16);
    } else if constexpr (kDType == DType::kF16) {
      return unpack_f16(i % 2 ? word >> 16 : word);
    } else {
      return bit_cast<float>(word);
    }
  }

  // The unit whose element i is f(i).
  template <class F>
  EP_DEVICE static Unit make(F f) {
    if constexpr (kWide) {
      Unit unit;
      EP_UNROLL
      for (int w = 0; w < 4; ++w)
        unit.word[w] = word_of(f(w * 4 / kBytes), f((w * 4 + 2) / kBytes));
      return unit;
    } else {
      return word_of(f(0), 0.0f);
    }
  }

 private:
  EP_DEVICE static uint32_t word_of(float low, float high) {
    if constexpr (kDType == DType::kBF16) {
      return pack_bf16(low, high);
    } else if constexpr (kDType == DType::kF16) {
      return pack_f16(low, high);
    } else {
      return bit_cast<uint32_t>(low);
    }
  }
};

template <bool kWide, class F>
EP_DEVICE void with_dtype(DType dtype, F f) {
  if (dtype == DType::kBF16) {
    f(Format<DType::kBF16, kWide>{});
  } else if (dtype == DType::kF16) {
    f(Format<DType::kF16, kWide>{});
  } else {
    f(Format<DType::kF32, kWide>{});
  }
}

// The only one that a lean kernel takes.
using LeanFormat = Format<DType::kBF16, true>;

// Calls f with the Format for rows of this many bytes.
template <bool kLean = false, class F>
EP_DEVICE void with_format(DType dtype, int row_bytes, F f) {
  if constexpr (kLean) {
    f(LeanFormat{});
  } else if (row_bytes % 16 == 0) {
    with_dtype<true>(dtype, f);
  } else {
    with_dtype<false>(dtype, f);
  }
}

}  // namespace jax_ep
