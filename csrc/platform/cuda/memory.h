// Loads, stores and atomics on a GPU, each named for its purpose.
#pragma once

#include <type_traits>

#include "csrc/platform/base.h"

namespace jax_ep {

// Flags, at system scope, because the other side may be another GPU or the host.

EP_DEVICE uint32_t load_acquire(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

EP_DEVICE uint32_t load_relaxed(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

EP_DEVICE void store_release(uint32_t* flag, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

EP_DEVICE void store_relaxed(uint32_t* flag, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Releases the accesses before its construction through several flags, for the price of one.
struct Release {
  EP_DEVICE Release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
  EP_DEVICE void store(uint32_t* flag, uint32_t value) const { store_relaxed(flag, value); }
};

// Atomics on a rank's own memory. None crosses a link: PCIe may not have them.

EP_DEVICE uint32_t exchange_relaxed(uint32_t* word, uint32_t value) {
  return atomicExch(word, value);
}

EP_DEVICE uint64_t exchange_relaxed(uint64_t* word, uint64_t value) {
  return atomicExch(reinterpret_cast<unsigned long long*>(word), value);
}

EP_DEVICE uint32_t add_relaxed(uint32_t* word, uint32_t value) { return atomicAdd(word, value); }

EP_DEVICE void add_relaxed(uint64_t* word, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}

EP_DEVICE uint32_t add_acquire_release(uint32_t* word, uint32_t value) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(word), "r"(value)
               : "memory");
  return old;
}

// Payload.

template <int kBytes>
using RawBits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class To, class From>
EP_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Makes the compiler work a value out here, and forget where it came from.
template <class T>
EP_DEVICE T opaque(T value) {
  if constexpr (std::is_same_v<T, Bits128>) {
    asm volatile(""
                 : "+r"(value.word[0]), "+r"(value.word[1]), "+r"(value.word[2]),
                   "+r"(value.word[3]));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// What is read once gives way in L2 to staged data that is yet to be read. The load is coherent.
template <class T>
EP_DEVICE T load_once(const T* from) {
  return bit_cast<T>(__ldcs(reinterpret_cast<const RawBits<sizeof(T)>*>(from)));
}

template <class T>
EP_DEVICE void store_output(T* to, T value) {
  using Raw = RawBits<sizeof(T)>;
  __stcs(reinterpret_cast<Raw*>(to), bit_cast<Raw>(value));
}

// Coherent accesses, which a flag's release and acquire order. A read-only load would escape that.
template <class T>
EP_DEVICE T load_staged(const T* from) {
  return bit_cast<T>(__ldcg(reinterpret_cast<const RawBits<sizeof(T)>*>(from)));
}

template <class T>
EP_DEVICE void store_staged(T* to, T value) {
  using Raw = RawBits<sizeof(T)>;
  __stwb(reinterpret_cast<Raw*>(to), bit_cast<Raw>(value));
}

}  // namespace jax_ep
