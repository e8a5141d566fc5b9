// The writes of cuda/wire.h, over the simulated network.
#pragma once

#include "csrc/platform/host/network.h"

namespace jax_ep {

constexpr bool kHasNetwork = true;

class Wire {
 public:
  // `address` is where the peer's heap is mapped.
  Wire(char* heap, uint64_t address) : heap_(heap), address_(address) {}

  static void publish() {}
  static void settle(const uint32_t*) {}

  void put(char* to, const char* from, int bytes) const {
    network().send({there(to), from, bytes, 0, address_});
  }

  void put_word(uint32_t* to, uint32_t value) const {
    network().send({there(to), nullptr, 4, value, address_});
  }

  static void complete() { network().complete(); }
  void fence() const { network().fence(); }
  void signal(uint32_t* flag, uint32_t value) const { put_word(flag, value); }

 private:
  // It ends with its thread, and so with the launch.
  static Network& network() {
    thread_local Network instance;
    return instance;
  }

  char* there(void* here) const {
    return reinterpret_cast<char*>(address_) + (static_cast<char*>(here) - heap_);
  }

  char* heap_;
  uint64_t address_;
};

}  // namespace jax_ep
