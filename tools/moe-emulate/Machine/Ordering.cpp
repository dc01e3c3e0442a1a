// Joins vector clocks.

#include "Machine/Ordering.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace moe::emulator {

const char *Access::getName() const {
  constexpr const char *names[] = {
      "read",        "atomic",          "wgmma read",    "bulk-copy read",
      "strong read", "write",           "write",         "stmatrix",
      "cp.async",    "bulk-copy write", "mbarrier.init", "discard"};
  return names[kind];
}

void Horizon::join(Horizon other) {
  all = std::max(all, other.all);
  if (!(lanes | other.lanes))
    return;
  lanes = (some > all ? lanes : 0) | (other.some > all ? other.lanes : 0);
  some = lanes ? std::max(some, other.some) : 0;
  if (lanes == allLanes)
    *this = {some};
}

struct Knowledge::Remote {
  static inline uint64_t count = 0;

  std::vector<std::shared_ptr<const Horizons>> blocks;
  uint64_t id = count++;
  /// Others that this one is known to include. The same pairs meet at every
  /// turn of a pipeline.
  mutable std::unordered_set<uint64_t> included;
};

bool Knowledge::coversRemote(uint64_t block, const Access &access) const {
  return remote && block < remote->blocks.size() && remote->blocks[block] &&
         covers(*remote->blocks[block], access);
}

void Knowledge::clear() {
  horizons.clear();
  remote.reset();
}

void Knowledge::learn(Agent agent, Horizon horizon) {
  if (agent >= horizons.size())
    horizons.resize(agent + 1);
  horizons[agent].join(horizon);
}

void Knowledge::join(Horizons &into, const Horizons &other) {
  if (into.size() < other.size())
    into.resize(other.size());
  for (size_t agent = 0; agent < other.size(); ++agent)
    into[agent].join(other[agent]);
}

Knowledge::RemotePointer Knowledge::join(const RemotePointer &a,
                                         const RemotePointer &b) {
  if (!a || b->included.contains(a->id))
    return b;
  if (a->included.contains(b->id))
    return a;
  auto joined = std::make_shared<Remote>(a->blocks);
  joined->blocks.resize(std::max(a->blocks.size(), b->blocks.size()));
  for (size_t block = 0; block < b->blocks.size(); ++block) {
    auto &mine = joined->blocks[block];
    const auto &theirs = b->blocks[block];
    if (!theirs || mine == theirs)
      continue;
    Horizons both = mine ? *mine : Horizons();
    join(both, *theirs);
    if (both == *theirs)
      mine = theirs;
    else if (both != *mine)
      mine = std::make_shared<Horizons>(std::move(both));
  }
  RemotePointer result = joined->blocks == a->blocks   ? a
                         : joined->blocks == b->blocks ? b
                                                       : joined;
  result->included.insert({a->id, b->id});
  return result;
}

void Knowledge::join(const Knowledge &other) {
  join(horizons, other.horizons);
  if (other.remote && other.remote != remote)
    remote = join(remote, other.remote);
}

void Knowledge::leave(uint64_t block) {
  if (horizons.empty())
    return;
  auto extended = std::make_shared<Remote>();
  if (remote)
    extended->blocks = remote->blocks;
  extended->blocks.resize(std::max<size_t>(extended->blocks.size(), block + 1));
  extended->blocks[block] =
      std::make_shared<Horizons>(std::exchange(horizons, {}));
  remote = extended;
}

void Knowledge::enter(uint64_t block) {
  if (remote && block < remote->blocks.size() && remote->blocks[block])
    horizons = *remote->blocks[block];
}

void View::clear() {
  for (Knowledge &level : levels)
    level.clear();
  followsGridWait = false;
}

void View::join(const View &other) {
  for (size_t level = 0; level < levels.size(); ++level)
    levels[level].join(other.levels[level]);
  followsGridWait |= other.followsGridWait;
}

View View::leaving(uint64_t block) const {
  View result = *this;
  for (Knowledge &level : result.levels)
    level.leave(block);
  return result;
}

View View::entering(uint64_t block) const {
  View result = *this;
  for (Knowledge &level : result.levels)
    level.enter(block);
  return result;
}

} // namespace moe::emulator
