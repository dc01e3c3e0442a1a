// What the lanes of a warp are ordered after, and the ways in which they learn
// more.

#ifndef MOE_EMULATE_MACHINE_WARPORDER_H
#define MOE_EMULATE_MACHINE_WARPORDER_H

#include "Machine/Ordering.h"

namespace moe::emulator {

class Warp;

/// Lanes share one view until some of them synchronise without the rest.
class WarpOrder {
public:
  WarpOrder(Warp &warp, Agent self) : warp(warp), self(self) {}

  /// Prepares for a new block.
  void reset();

  const View &getView(unsigned lane) const {
    const Group *group = groups.data();
    while (!(group->lanes >> lane & 1))
      ++group;
    return group->view;
  }
  /// Whether `lane` is ordered after an access made in this block.
  bool sees(unsigned lane, Access access, Visibility level = Seen) const {
    const Knowledge &known = getView(lane)[level];
    if (known.covers(access))
      return true;
    access.lanes &= ~(1u << lane);
    return level == Seen && access.agent == self &&
           access.clock != Access::inFlight &&
           (!access.lanes || known.covers(access));
  }
  /// The same for an instruction that the whole warp runs as one.
  bool allSee(const Access &access, Visibility level = Seen) const;

  /// Adds the past of `lanes` to `into`.
  void release(LaneMask lanes, View &into);
  void acquire(LaneMask lanes, const View &from);
  /// Orders `lanes` after what `agent` did before `time`.
  void acquire(LaneMask lanes, Agent agent, Clock time);
  /// Orders the earlier accesses of `members` before their later ones.
  void synchronize(LaneMask members);
  void fenceProxy(LaneMask lanes, Visibility level);
  void fence(LaneMask lanes, Semantics semantics);

  /// The effects of a strong read and a strong write of a generic address.
  void observe(LaneMask lanes, uint64_t address, Semantics semantics);
  void publish(LaneMask lanes, uint64_t address, Semantics semantics,
               bool isUpdate);

  Clock clock = 0;
  Clock synchronizedAt = 0; // When all lanes last did.

private:
  struct Group {
    LaneMask lanes;
    View view;
  };
  /// What passes between threads of one block, and what passes between any.
  struct ScopedViews {
    View block, device;
  };

  /// Lanes that have exited go along with the whole of the rest.
  LaneMask widen(LaneMask lanes) const;
  template <typename Change>
  void update(LaneMask lanes, Change change);
  void release(LaneMask lanes, ScopedViews &into, Semantics semantics);

  Warp &warp;
  Agent self;
  std::vector<Group> groups;
  /// What relaxed reads have found for a later fence to acquire, and what an
  /// earlier fence has left for relaxed writes to release.
  ScopedViews observed, fenced;
};

} // namespace moe::emulator

#endif
