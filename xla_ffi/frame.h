// One custom call's operands, results and attributes, in the terms of csrc.
#pragma once

#include <stdexcept>
#include <string>

#include "csrc/kernels/calls.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ep {

namespace ffi = xla::ffi;

inline int64_t attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<int64_t>(name);
  if (!value.has_value()) throw std::invalid_argument(value.error().message());
  return *value;
}

// An operand or a result. A local group's have a leading axis of ranks, so dimensions are counted
// from the last.
class Buffer {
 public:
  explicit Buffer(ffi::AnyBuffer buffer) : buffer_(buffer) {}

  int columns() const { return buffer_.dimensions().back(); }
  int rows() const { return buffer_.dimensions()[buffer_.dimensions().size() - 2]; }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(buffer_.untyped_data());
  }

  // Tokens and rows are moved 16 bytes at a time where their width allows.
  void* payload() const {
    if (reinterpret_cast<uintptr_t>(data()) % 16 != 0 && buffer_.size_bytes() > 0) {
      throw std::invalid_argument("jax_ep expected 16-byte aligned arrays. Copy this one first.");
    }
    return data();
  }

  DType dtype() const {
    switch (buffer_.element_type()) {
      case ffi::BF16:
        return DType::kBF16;
      case ffi::F16:
        return DType::kF16;
      case ffi::F32:
        return DType::kF32;
      case ffi::S32:
        return DType::kS32;
      case ffi::F8E4M3FN:
        return DType::kE4M3;
      default:
        throw std::invalid_argument("jax_ep has no kernel for this dtype");
    }
  }

 private:
  ffi::AnyBuffer buffer_;
};

// Operands and results are taken in order. jax_ep/_exchange/primitives/exchanges.py lists them.
class Frame {
 public:
  Frame(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  int64_t operator[](std::string_view name) const { return attribute(attributes_, name); }
  bool flag(std::string_view name) const { return (*this)[name] != 0; }

  int operands_left() const { return operands_.size() - operands_taken_; }

  Buffer operand() {
    const auto buffer = operands_.get<ffi::AnyBuffer>(operands_taken_++);
    if (!buffer.has_value()) throw std::invalid_argument(buffer.error().message());
    return Buffer(*buffer);
  }

  Buffer result() {
    auto buffer = results_.get<ffi::AnyBuffer>(results_taken_++);
    if (!buffer.has_value()) throw std::invalid_argument(buffer.error().message());
    return Buffer(**buffer);
  }

  // `slots` is any [T, K] array of the call.
  Shape shape(const Buffer& slots, int ranks) const {
    const int experts = (*this)["experts"];
    return {.tokens = slots.rows(),
            .slots = slots.columns(),
            .experts = experts,
            .local_experts = ceil_div(experts, ranks),
            .capacity = int((*this)["capacity"]),
            .alignment = int((*this)["alignment"]),
            .zero_tail = flag("zero_tail"),
            .site = uint32_t((*this)["site"])};
  }

 private:
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  int operands_taken_ = 0, results_taken_ = 0;
};

}  // namespace jax_ep
