// The GPU's accesses in C++ terms. Payload is not atomic, so ThreadSanitizer reports any access to
// it that the flags do not order.
#pragma once

#include <bit>
#include <cstring>

#include "csrc/platform/base.h"

namespace jax_ep {

using std::bit_cast;

inline uint32_t load_acquire(const uint32_t* flag) {
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

inline uint32_t load_relaxed(const uint32_t* flag) {
  return __atomic_load_n(flag, __ATOMIC_RELAXED);
}

inline void store_release(uint32_t* flag, uint32_t value) {
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

inline void store_relaxed(uint32_t* flag, uint32_t value) {
  __atomic_store_n(flag, value, __ATOMIC_RELAXED);
}

// ThreadSanitizer does not follow fences.
struct Release {
  Release() {}
  void store(uint32_t* flag, uint32_t value) const { store_release(flag, value); }
};

template <class T>
T exchange_relaxed(T* word, std::type_identity_t<T> value) {
  return __atomic_exchange_n(word, value, __ATOMIC_RELAXED);
}

template <class T>
T add_relaxed(T* word, std::type_identity_t<T> value) {
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

inline uint32_t add_acquire_release(uint32_t* word, uint32_t value) {
  return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
}

template <class T>
T opaque(T unit) {
  return unit;
}

// A GPU faults on a misaligned access, so the host does too.
template <class T>
T* aligned(T* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T) != 0) __builtin_trap();
  return address;
}

template <class T>
T load_once(const T* from) {
  return *aligned(from);
}

template <class T>
void store_output(T* to, T value) {
  *aligned(to) = value;
}

template <class T>
T load_staged(const T* from) {
  return *aligned(from);
}

template <class T>
void store_staged(T* to, T value) {
  *aligned(to) = value;
}

}  // namespace jax_ep
