// Happens-before: accesses carry a logical time, and each thread has a view of
// the accesses that it is ordered after.

#ifndef MOE_EMULATE_MACHINE_ORDERING_H
#define MOE_EMULATE_MACHINE_ORDERING_H

#include "Ptx/Program.h"

#include <array>
#include <memory>
#include <unordered_map>

namespace moe::emulator {

/// Logical time within a block. It starts at 1.
using Clock = uint32_t;

/// Whatever makes accesses in an order of its own. A block's warps come first.
/// The rest stand for asynchronous work: a warpgroup's wgmmas, a thread's bulk
/// stores, or the copies that complete on one mbarrier.
using Agent = uint16_t;

struct Access {
  enum Kind : uint8_t {
    Read,
    Atomic, // In shared memory, any strong access.
    WgmmaRead,
    BulkRead,
    StrongRead,
    Write,
    RepeatedWrite, // Of the value that a concurrent write stored.
    MatrixWrite,
    Copy,
    BulkWrite,
    BarrierInit,
    Discard,
  };
  static constexpr Clock inFlight = ~Clock(0);

  bool isRead() const { return kind <= StrongRead && kind != Atomic; }
  bool isStrong() const { return kind == Atomic || kind == StrongRead; }
  bool isAsyncProxy() const {
    return kind == WgmmaRead || kind == BulkRead || kind == BulkWrite;
  }
  const char *getName() const;

  Clock clock = 0;
  LaneMask lanes = 0;
  uint32_t line = 0;
  Agent agent = 0;
  Kind kind = Write;
  uint8_t warp : 7 = 0;       // That issued it.
  uint8_t hasEarlier : 1 = 0; // It stands for older ones of its warp too.
};

/// How much of one agent's past is known: all of it before `all`, and that of
/// `lanes` before `some`. Joining two partial horizons gives the later time and
/// both sets of lanes, which may hide a race but never invents one.
struct Horizon {
  Clock all = 1, some = 0;
  LaneMask lanes = 0;

  static Horizon before(Clock time, LaneMask lanes = allLanes) {
    return lanes == allLanes ? Horizon{time} : Horizon{1, time, lanes};
  }
  bool covers(const Access &access) const {
    return access.clock < all ||
           (access.clock < some && !(access.lanes & ~lanes));
  }
  void join(Horizon other);
  bool operator==(const Horizon &) const = default;
};

/// A vector clock. The part about other blocks is large and seldom changes, so
/// copies share it.
class Knowledge {
public:
  bool covers(const Access &access) const { return covers(horizons, access); }
  bool coversRemote(uint64_t block, const Access &access) const;
  bool isEmpty() const { return horizons.empty() && !remote; }

  void clear();
  void learn(Agent agent, Horizon horizon);
  void join(const Knowledge &other);
  /// Convert from and to the terms of `block`, in which it is the local one.
  void leave(uint64_t block);
  void enter(uint64_t block);

private:
  using Horizons = std::vector<Horizon>;
  struct Remote;
  using RemotePointer = std::shared_ptr<const Remote>;

  static bool covers(const Horizons &horizons, const Access &access) {
    return access.agent < horizons.size()
               ? horizons[access.agent].covers(access)
               : !access.clock;
  }
  static void join(Horizons &into, const Horizons &other);
  static RemotePointer join(const RemotePointer &a, const RemotePointer &b);

  Horizons horizons;
  RemotePointer remote;
};

/// An access is seen if it happens before now. The async proxy needs more: a
/// proxy fence for the access's state space must lie on the way.
enum Visibility { Seen, FencedShared, FencedGlobal };

struct View {
  Knowledge &operator[](Visibility level) { return levels[level]; }
  const Knowledge &operator[](Visibility level) const { return levels[level]; }

  void clear();
  void join(const View &other);
  View leaving(uint64_t block) const;
  View entering(uint64_t block) const;

  std::array<Knowledge, 3> levels;
  bool followsGridWait = false; // A griddepcontrol.wait is in the past.
};

/// What acquiring from each address would teach.
using Releases = std::unordered_map<uint64_t, View>;

/// Asynchronous operations that are waited for in groups, oldest first.
class CommitGroups {
public:
  void commit(Clock now) { commits.push_back(now); }
  /// The time before which all is complete once only `kept` groups are pending.
  Clock getCompleted(size_t kept) const {
    return commits.size() > kept ? commits[commits.size() - 1 - kept] : 1;
  }

private:
  std::vector<Clock> commits;
};

} // namespace moe::emulator

#endif
