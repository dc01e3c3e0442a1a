// The process's state behind the stand-in libraries, and the wrapper round
// their calls.

#ifndef MOE_EMULATE_DRIVER_DRIVER_H
#define MOE_EMULATE_DRIVER_DRIVER_H

#include "Driver/Device.h"

#include <condition_variable>
#include <mutex>

#define MOE_EXPORT extern "C" __attribute__((visibility("default")))
/// Starts the definition of a driver entry point.
#define MOE_DRIVER_CALL MOE_EXPORT Status

namespace moe::emulator {

/// Thrown for an outcome that a correct program may meet, such as a failed
/// query. Unlike a Fault, it is only returned.
struct Refusal {
  Status status;
};

class Driver {
public:
  Driver();

  /// Prints a fault and makes moe-emulate fail.
  void report(const std::string &message) const;
  void trace(const std::string &line, unsigned gpu) const;

  void initialize();
  Device &getDevice(int ordinal);

  /// Sleeps, without the lock, until another thread has made `isDone` true.
  void waitUntil(const std::function<bool()> &isDone) {
    changed.wait(mutex, isDone);
  }
  /// The same for a moment, so that a program which polls does not take a core.
  bool waitBriefly(const std::function<bool()> &isDone) {
    return changed.wait_for(mutex, std::chrono::milliseconds(2), isDone);
  }
  void wakeWaiters() { changed.notify_all(); }

  /// Guards all of the emulator's state.
  static inline std::mutex mutex;

  const Settings settings;
  const uint64_t seed;
  /// Those that the process can see. cuInit makes them.
  std::deque<Device> devices;
  PinnedMemory pinned;

private:
  const unsigned gpus;
  const std::string tracePath, faultsPath;
  std::condition_variable_any changed;
};

/// The devices of the calling thread's contexts. The last is current.
std::vector<Device *> &getContextStack();

enum class Needs { Nothing, Initialization };

/// Runs the body of an entry point under the driver's lock, and turns what it
/// throws into a status.
Status serve(Needs needs, const std::function<void(Driver &)> &body,
             const char *caller = __builtin_FUNCTION());

/// The same for one that works on the current context.
Status serve(const std::function<void(Device &)> &body,
             const char *caller = __builtin_FUNCTION());

template <typename T>
T &required(T *pointer) {
  if (!pointer)
    fail(Status::InvalidValue, "a required pointer is null");
  return *pointer;
}

} // namespace moe::emulator

#endif
