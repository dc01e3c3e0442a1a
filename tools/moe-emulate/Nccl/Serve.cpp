// Turns exceptions into NCCL's results, and answers its calls about those.

#include "Nccl/Serve.h"

#include <cstdio>

namespace moe::emulator::nccl {

static char lastError[1024];

Failure attempt(Driver &driver, const std::string &place,
                const std::function<void()> &body) {
  try {
    body();
    return {};
  } catch (const Failure &failure) {
    return failure;
  } catch (const Refusal &refusal) {
    return {Result::UnhandledCudaError,
            concat("CUDA failed with error ", int(refusal.status))};
  } catch (const std::bad_alloc &) {
    return {Result::SystemError, "out of memory"};
  } catch (const Fault &fault) {
    driver.report(concat(place, ": ", fault.what()));
    bool isArgument = fault.status == invalidArgument ||
                      fault.status == Status::InvalidHandle;
    return {isArgument                     ? Result::InvalidArgument
            : fault.status == invalidUsage ? Result::InvalidUsage
                                           : Result::UnhandledCudaError,
            fault.what()};
  }
}

Result announce(const Failure &failure) {
  if (failure.result != Result::Success)
    std::snprintf(lastError, sizeof(lastError), "%s", failure.message.c_str());
  return failure.result;
}

Result serve(const std::function<Result(Driver &)> &body, const char *caller) {
  Result result = Result::UnhandledCudaError;
  emulator::serve(Needs::Nothing, [&](Driver &driver) {
    Failure failure = attempt(driver, caller, [&] { result = body(driver); });
    if (failure.result != Result::Success)
      result = announce(failure);
  });
  return result;
}

MOE_NCCL_CALL ncclGetVersion(int *version) {
  return serve([&](Driver &) {
    required(version) = 22809;
    return Result::Success;
  });
}

MOE_EXPORT const char *ncclGetErrorString(Result result) {
  static constexpr const char *texts[] = {"no error",
                                          "unhandled cuda error",
                                          "unhandled system error",
                                          "internal error",
                                          "invalid argument",
                                          "invalid usage",
                                          "remote process exited",
                                          "operation in progress"};
  return size_t(result) < std::size(texts) ? texts[size_t(result)]
                                           : "unknown result";
}

MOE_EXPORT const char *ncclGetLastError(void *) { return lastError; }

} // namespace moe::emulator::nccl
