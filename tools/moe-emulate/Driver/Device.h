// The state behind the stand-in driver, and the checks that its calls share.

#ifndef MOE_EMULATE_DRIVER_DEVICE_H
#define MOE_EMULATE_DRIVER_DEVICE_H

#include "Machine/Grid.h"

#include <chrono>
#include <functional>
#include <random>
#include <thread>

/// Starts the definition of a driver entry point.
#define MOE_DRIVER_CALL extern "C" __attribute__((visibility("default"))) Status

namespace moe::emulator {

using DevicePointer = uint64_t;

inline uintptr_t lastHandle = 0;

/// Objects that the program knows by opaque handles. A handle is never reused,
/// so a stale one is noticed.
template <typename T>
class HandleTable {
public:
  explicit HandleTable(const char *kind) : kind(kind) {}

  void *add(T object) {
    void *handle = reinterpret_cast<void *>(lastHandle += 16);
    objects.emplace(handle, std::move(object));
    return handle;
  }
  T &get(void *handle) {
    auto found = objects.find(handle);
    if (found == objects.end())
      fail(Status::InvalidHandle, "invalid ", kind, " handle");
    return found->second;
  }
  void remove(void *handle) {
    get(handle);
    objects.erase(handle);
  }
  auto begin() { return objects.begin(); }
  auto end() { return objects.end(); }

private:
  const char *kind;
  std::map<void *, T> objects;
};

struct Function {
  const Kernel *kernel;
  int maxDynamicSharedBytes;
};

struct LoadedModule {
  Module module;
  std::map<std::string, void *> functions;
};

class Device;
struct Stream;

/// Something enqueued on a stream, with its arguments frozen.
using Work = std::function<void(Device &, Stream &)>;
using Graph = std::vector<Work>;

struct Capture {
  Graph graph;
  std::thread::id thread;
  enum Mode { Global, ThreadLocal, Relaxed } mode;
  bool isInvalidated = false;
};

struct Stream {
  bool isBlocking = true; // It synchronises with the legacy default stream.
  std::optional<Capture> capture;
  RunningKernels running;
};

struct Event {
  bool isTimed;
  std::optional<std::chrono::steady_clock::time_point> time;
};

/// What the primary context owns. It all goes with the last release.
struct Context {
  HandleTable<LoadedModule> modules{"module"};
  HandleTable<Function> functions{"function"};
  HandleTable<Stream> streams{"stream"};
  Stream legacyStream, perThreadStream;
  HandleTable<Graph> graphs{"graph"}, executableGraphs{"executable graph"};
  HandleTable<Event> events{"event"};
  /// The first kernel fault, which every later call returns.
  Status stickyError = Status::Success;
};

/// Work runs to completion within the call that enqueues it.
class Device {
public:
  Device();

  /// Prints a fault and makes moe-emulate fail.
  void report(const std::string &message) const;
  template <typename... Parts>
  void trace(Parts... parts) const {
    if (!tracePath.empty())
      appendLine(tracePath, concat(parts...));
  }

  Stream &getStream(void *handle);
  /// Does the work, or adds it to the stream's capture.
  void enqueue(void *stream, Work work);
  /// Waits for one stream or for all, which no capture allows.
  void synchronize(Stream &stream);
  void synchronize();
  /// Checks a call that acts at once, and so would be missing from a graph.
  void checkNoCapture();

  const Settings settings;
  GlobalMemory memory;
  std::mt19937_64 random;
  bool isInitialized = false;
  unsigned retainCount = 0;
  Context context;

private:
  static void appendLine(const std::string &path, const std::string &line);

  std::string tracePath, faultsPath;
};

/// The calling thread's contexts. The last is current.
std::vector<Context *> &getContextStack();

/// Thrown for an outcome that a correct program may meet, such as a failed
/// query. Unlike a Fault, it is only returned.
struct Refusal {
  Status status;
};

enum class Needs { Nothing, Initialization, Context };

/// Runs the body of an entry point under the driver's lock, and turns what it
/// throws into a status.
Status serve(Needs needs, const std::function<void(Device &)> &body,
             const char *caller = __builtin_FUNCTION());

template <typename T>
T &required(T *pointer) {
  if (!pointer)
    fail(Status::InvalidValue, "a required pointer is null");
  return *pointer;
}

} // namespace moe::emulator

#endif
