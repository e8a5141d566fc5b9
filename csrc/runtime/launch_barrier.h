#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace jax_ep {

// Where the threads that drive one process's GPUs meet, before and after they launch an exchange.
// Loading a module or allocating on one GPU can wait for kernels on the others, so no thread may
// be doing that while a kernel already waits for a launch that has not been made.
class LaunchBarrier {
 public:
  explicit LaunchBarrier(int threads) : threads_(threads) {}

  // False, now and from then on, if a thread has not come in time.
  bool pass(std::chrono::nanoseconds timeout) {
    std::unique_lock lock(mutex_);
    if (broken_) return false;
    const uint64_t round = round_;
    if (++arrived_ == threads_) {
      arrived_ = 0;
      ++round_;
    } else if (!changed_.wait_for(lock, timeout, [&] { return round_ != round || broken_; })) {
      broken_ = true;
    }
    changed_.notify_all();
    return round_ != round;
  }

 private:
  const int threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int arrived_ = 0;
  uint64_t round_ = 0;
  bool broken_ = false;
};

}  // namespace jax_ep
