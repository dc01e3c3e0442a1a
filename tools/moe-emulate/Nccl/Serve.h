// NCCL's results, and the wrapper round its calls.

#ifndef MOE_EMULATE_NCCL_SERVE_H
#define MOE_EMULATE_NCCL_SERVE_H

#include "Driver/Driver.h"

/// Starts the definition of an NCCL entry point.
#define MOE_NCCL_CALL MOE_EXPORT Result

namespace moe::emulator::nccl {

/// ncclResult_t.
enum class Result {
  Success,
  UnhandledCudaError,
  SystemError,
  InternalError,
  InvalidArgument,
  InvalidUsage,
  RemoteError,
  InProgress,
};

/// The statuses of the Faults that stand for those two results.
inline constexpr Status invalidArgument = Status::InvalidValue,
                        invalidUsage = Status::IllegalState;

/// An error. If thrown, it is one that a correct program may meet.
struct Failure {
  Result result = Result::Success;
  std::string message;
};

/// Runs `body` and returns what it threw, after reporting a Fault of `place`.
Failure attempt(Driver &driver, const std::string &place,
                const std::function<void()> &body);

/// Returns the result, and keeps the message for ncclGetLastError.
Result announce(const Failure &failure);

/// Runs the body of an entry point under the driver's lock.
Result serve(const std::function<Result(Driver &)> &body,
             const char *caller = __builtin_FUNCTION());

} // namespace moe::emulator::nccl

#endif
