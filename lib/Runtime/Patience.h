// Waiting for what can only be polled.

#ifndef MOE_RUNTIME_PATIENCE_H
#define MOE_RUNTIME_PATIENCE_H

#include <algorithm>
#include <chrono>
#include <thread>

namespace moe::runtime {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// One wait, from its start to its deadline.
class Patience {
public:
  explicit Patience(double timeout) : timeout(timeout) {}

  double getSecondsLeft() const {
    return timeout - Seconds(Clock::now() - start).count();
  }
  bool isExhausted() const { return getSecondsLeft() <= 0; }

  /// Comes between polls. A short wait only yields, for the sake of latency. A
  /// long one sleeps for a small part of its length so far.
  void pause() const {
    using namespace std::chrono_literals;
    Clock::duration waited = Clock::now() - start;
    if (waited < 2ms)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(
          std::min<Clock::duration>(waited / 64, 500us));
  }

private:
  Clock::time_point start = Clock::now();
  double timeout;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_PATIENCE_H
