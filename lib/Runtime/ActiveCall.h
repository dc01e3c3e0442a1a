// The part of a running call that the CPU and CUDA have in common.

#ifndef MOE_RUNTIME_ACTIVECALL_H
#define MOE_RUNTIME_ACTIVECALL_H

#include "moe/ModuleABI.h"

#include <exception>

namespace moe::runtime {

class CollectiveCall;
class Transport;

/// Each target derives from a copy of this, and fills in its own fields.
struct ActiveCall : MoeAbiCall {
  /// Runs `step` unless an earlier one has failed.
  template <typename Step>
  void attempt(const Step &step) noexcept {
    if (failed)
      return;
    try {
      step();
    } catch (...) {
      failure = std::current_exception();
      failed = 1;
    }
  }

  /// Fills in the fields of collectives, runs `entry`, settles with the other
  /// ranks, and throws the first failure. `faults` and `stream` must be set.
  void run(MoeAbiRun *entry);

  /// Null if the function has no collectives.
  Transport *getTransport() const;

  CollectiveCall *collectives = nullptr;
  /// If set, is called after each step that may have waited for other ranks.
  void (*resume)(ActiveCall &call) = nullptr;
  /// CUDA: where the kernels go.
  void *stream = nullptr;
  /// Exceptions cannot pass through generated code, so they wait here.
  std::exception_ptr failure;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_ACTIVECALL_H
