// One emulated GPU: its context, and the rules of its streams and captures.

#ifndef MOE_EMULATE_DRIVER_DEVICE_H
#define MOE_EMULATE_DRIVER_DEVICE_H

#include "Driver/Scheduler.h"

#include <chrono>
#include <functional>
#include <random>
#include <thread>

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

struct Capture {
  /// Fails, and dooms the capture.
  [[noreturn]] void invalidate(Status status, const char *cause);

  std::thread::id thread;
  enum Mode { Global, ThreadLocal, Relaxed } mode;
  Graph graph;
  LaneId lanes = 1;
  bool isInvalidated = false;
};

/// A stream's part in a capture, whose graph has lanes of its own.
struct Branch {
  std::shared_ptr<Capture> capture;
  LaneId lane = 0;
  Frontier frontier;
};

struct Stream {
  bool isBlocking = true; // It synchronises with the legacy default stream.
  /// Its own lane, and those for the other branches of graphs launched on it.
  std::vector<LaneId> lanes;
  /// What its next work follows.
  Frontier frontier;
  Branch branch;
  /// Non-blocking NCCL groups that the program has yet to poll to success.
  unsigned unpolledGroups = 0;
};

/// A place on a stream, for others to wait for.
struct Mark {
  Frontier frontier;
  /// Present if the frontier is that of a capture, which may have ended.
  std::optional<std::weak_ptr<Capture>> capture;
};

struct Event {
  bool isTimed;
  std::optional<Mark> mark;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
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

class Driver;

/// Work runs within the call that enqueues it. But beside a communicator, it
/// runs only once the host or another rank needs it, by when the messages that
/// may overlap it are known.
class Device {
public:
  Device(Driver &driver, int ordinal, unsigned gpu);

  template <typename... Parts>
  void trace(const Parts &...parts) const {
    traceLine(concat(parts...));
  }
  /// Checks a buffer in device or pinned memory.
  std::byte *locate(uint64_t address, uint64_t size) const;

  template <typename Visit>
  void forEachStream(Visit visit) {
    visit(context.legacyStream);
    visit(context.perThreadStream);
    for (auto &[handle, stream] : context.streams)
      visit(stream);
  }
  Stream &findStream(void *handle);
  /// Also checks that the program may use the stream now.
  Stream &getStream(void *handle);

  /// Adds work to the stream, or to its capture.
  void enqueue(Stream &stream, Work work);
  void enqueue(Stream &stream, const Graph &graph);
  Mark mark(Stream &stream);
  void enqueueWait(Stream &stream, const Mark &mark);

  /// Runs what can run. A fault becomes the sticky error.
  void advance();
  /// Reports a fault of the device's work, and ends all of it.
  void stop(const Fault &fault);
  bool hasFinished(const Frontier &point) const {
    return scheduler.hasFinished(point);
  }
  /// Throws NotReady unless the work before `point` finishes at once. It may
  /// throw it even then.
  void query(Frontier point);
  void waitFor(Frontier point);
  /// All that is on the stream, which no capture allows the host to ask for.
  Frontier getEnd(Stream &stream);
  /// Waits for all work that is not captured, as freeing something does.
  void drain() { waitFor(scheduler.getEnqueued()); }
  void synchronize();
  /// Checks a call that acts at once, and so would be missing from a graph.
  void checkNoCapture();
  void checkHealth() const;
  /// Drops a reference to the primary context.
  void release();

  Driver &driver;
  const Settings &settings;
  /// Its number in this process, and on the emulated host.
  const int ordinal;
  const unsigned gpu;
  GlobalMemory memory;
  std::mt19937_64 random;
  unsigned retainCount = 0, communicators = 0;
  Context context;

private:
  void traceLine(const std::string &line) const;
  Frontier &getFrontier(Stream &stream);
  LaneId getLane(Stream &stream, size_t branch);
  void submit(LaneId lane, Frontier &point, Work work);
  /// Whether the work before `point` has finished, after running what it can.
  bool reaches(const Frontier &point);
  void observe(const Frontier &point);

  Scheduler scheduler{memory};
  bool hasEnqueuedSinceQuery = false;
  unsigned stalledQueries = 0;
};

} // namespace moe::emulator

#endif
