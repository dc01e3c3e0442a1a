// Releases, acquires and fences, as the PTX memory model defines them.

#include "Machine/WarpOrder.h"

#include "Machine/Block.h"

#include <algorithm>

namespace moe::emulator {

void WarpOrder::reset() {
  groups.resize(1);
  groups[0].lanes = allLanes;
  groups[0].view.clear();
  observed = fenced = {};
  clock = synchronizedAt = 1;
}

LaneMask WarpOrder::widen(LaneMask lanes) const {
  return warp.live & ~lanes ? lanes : allLanes;
}

bool WarpOrder::allSee(const Access &access, Visibility level) const {
  bool isCollective = !access.lanes || access.kind == Access::MatrixWrite;
  return (level == Seen && access.agent == self && isCollective) ||
         std::ranges::all_of(groups, [&](const Group &group) {
           return group.view[level].covers(access);
         });
}

template <typename Change>
void WarpOrder::update(LaneMask lanes, Change change) {
  lanes = widen(lanes);
  for (size_t i = 0, count = groups.size(); i < count; ++i) {
    if (!(groups[i].lanes & lanes))
      continue;
    if (LaneMask others = groups[i].lanes & ~lanes) {
      groups.push_back({others, groups[i].view});
      groups[i].lanes &= lanes;
    }
    change(groups[i].view);
  }
}

void WarpOrder::release(LaneMask lanes, View &into) {
  lanes = widen(lanes);
  clock = warp.block.tick();
  for (const Group &group : groups)
    if (group.lanes & lanes)
      into.join(group.view);
  into[Seen].learn(self, Horizon::before(clock, lanes));
}

void WarpOrder::acquire(LaneMask lanes, const View &from) {
  update(lanes, [&](View &view) { view.join(from); });
}

void WarpOrder::acquire(LaneMask lanes, Agent agent, Clock time) {
  update(lanes,
         [&](View &view) { view[Seen].learn(agent, Horizon::before(time)); });
}

void WarpOrder::synchronize(LaneMask members) {
  members = widen(members);
  if (members == allLanes) {
    for (; groups.size() > 1; groups.pop_back())
      groups[0].view.join(groups.back().view);
    groups[0].lanes = allLanes;
    clock = synchronizedAt = warp.block.tick();
    return groups[0].view[Seen].learn(self, Horizon::before(clock));
  }
  Group joined{members};
  release(members, joined.view);
  for (Group &group : groups)
    group.lanes &= ~members;
  std::erase_if(groups, [](const Group &group) { return !group.lanes; });
  groups.push_back(std::move(joined));
}

// The lanes learn of each other's fences here, but an access must also be seen,
// and that takes a barrier.
void WarpOrder::fenceProxy(LaneMask lanes, Visibility level) {
  clock = warp.block.tick();
  update(lanes, [&](View &view) {
    view[level].join(view[Seen]);
    view[level].learn(self, Horizon::before(clock, widen(lanes)));
  });
}

void WarpOrder::release(LaneMask lanes, ScopedViews &into,
                        Semantics semantics) {
  release(lanes, into.block);
  if (!semantics.isBlockScoped && warp.block.grid.history)
    into.device = into.block.leaving(warp.block.serial);
}

void WarpOrder::fence(LaneMask lanes, Semantics semantics) {
  if (semantics.acquires) {
    acquire(lanes, observed.block);
    if (!semantics.isBlockScoped)
      acquire(lanes, observed.device.entering(warp.block.serial));
  }
  if (semantics.releases)
    release(lanes, fenced, semantics);
}

void WarpOrder::observe(LaneMask lanes, uint64_t address, Semantics semantics) {
  Block &block = warp.block;
  if (auto found = block.releases.find(address);
      found != block.releases.end()) {
    if (semantics.acquires)
      acquire(lanes, found->second);
    else
      observed.block.join(found->second);
  }
  auto found = block.grid.releases.find(address);
  if (found == block.grid.releases.end() || semantics.isBlockScoped)
    return;
  if (semantics.acquires)
    acquire(lanes, found->second.entering(block.serial));
  else
    observed.device.join(found->second);
}

void WarpOrder::publish(LaneMask lanes, uint64_t address, Semantics semantics,
                        bool isUpdate) {
  Block &block = warp.block;
  // An atomic update continues a release sequence, and a store ends it.
  if (!isUpdate) {
    block.releases.erase(address);
    block.grid.releases.erase(address);
  }
  bool isShared = address >> 32 == getWindow(Space::Shared) >> 32;
  semantics.isBlockScoped |= isShared;
  ScopedViews released;
  if (semantics.releases)
    release(lanes, released, semantics);
  const ScopedViews &views = semantics.releases ? released : fenced;
  if (views.block[Seen].isEmpty())
    return;
  block.releases[address].join(views.block);
  if (!semantics.isBlockScoped)
    block.grid.releases[address].join(views.device);
}

} // namespace moe::emulator
