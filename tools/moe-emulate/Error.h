// How the emulator reports failure: a driver status with a message.

#ifndef MOE_EMULATE_ERROR_H
#define MOE_EMULATE_ERROR_H

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace moe::emulator {

/// The values of CUresult that the emulator returns.
enum class Status {
  Success = 0,
  InvalidValue = 1,
  OutOfMemory = 2,
  NotInitialized = 3,
  NoDevice = 100,
  InvalidDevice = 101,
  InvalidContext = 201,
  NoBinaryForGpu = 209,
  InvalidPtx = 218,
  InvalidHandle = 400,
  IllegalState = 401,
  NotFound = 500,
  NotReady = 600,
  IllegalAddress = 700,
  LaunchTimeout = 702,
  IllegalInstruction = 715,
  MisalignedAddress = 716,
  LaunchFailed = 719,
  CooperativeLaunchTooLarge = 720,
  NotSupported = 801,
  CaptureUnsupported = 900,
  CaptureInvalidated = 901,
  CaptureMerge = 902,
  CaptureUnmatched = 903,
  CaptureUnjoined = 904,
  CaptureIsolation = 905,
  CaptureImplicit = 906,
  CapturedEvent = 907,
};

struct Hex {
  uint64_t value;
  friend std::ostream &operator<<(std::ostream &out, Hex hex) {
    return out << "0x" << std::hex << hex.value << std::dec;
  }
};

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// A mistake in the emulated program.
struct Fault : std::runtime_error {
  Fault(Status status, const std::string &cause)
      : std::runtime_error(cause), status(status) {}
  Status status;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status,
                                                 Parts... parts) {
  throw Fault(status, concat(parts...));
}

} // namespace moe::emulator

#endif
