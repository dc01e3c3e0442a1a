// Schedules blocks and warps, and implements barriers.

#include "Machine/Block.h"

#include <algorithm>
#include <numeric>

namespace moe::emulator {

static unsigned countWarps(const Launch &launch) {
  return (launch.block.count() + warpSize - 1) / warpSize;
}

Block::Block(Launch &launch, GlobalMemory &global, std::mt19937_64 &random)
    : launch(launch), global(global), random(random),
      shared(*launch.kernel, launch.dynamicSharedBytes, countWarps(launch)) {
  for (unsigned index = 0; index < countWarps(launch); ++index)
    warps.emplace_back(*this, index);
  for (unsigned thread = 0; thread < warps.size() * warpSize; ++thread)
    threadIds.push_back(launch.block.locate(thread));
}

void Block::report(const Warp &warp, const Fault &fault) const {
  fail(fault.status, "kernel '", launch.kernel->name, "', block ", id,
       ", thread ", threadIds[warp.index * warpSize + warp.lane], ", PTX line ",
       warp.getLine(), ": ", fault.what());
}

void Block::reportDeadlock() {
  std::string cause = "deadlock";
  for (Warp &warp : warps)
    if (warp.live)
      cause += "\n  " + warp.describeWait();
  report(*unfinished.front(), Fault(Status::LaunchTimeout, cause));
}

bool Block::runWarp(Warp &warp) {
  // Slices are long enough to keep the warp's registers in cache, and end so
  // that one warp can poll for another.
  constexpr unsigned longestSlice = 8192;
  try {
    return warp.run(1 + random() % longestSlice);
  } catch (const Fault &fault) {
    report(warp, fault);
  }
}

void Block::run(Dim3 blockId) {
  id = blockId;
  shared.reset();
  barriers.fill({});
  tick();
  for (Warp &warp : warps) {
    warp.start(now);
    unfinished.push_back(&warp);
  }
  while (!unfinished.empty()) {
    std::ranges::shuffle(unfinished, random);
    bool progressed = false;
    for (Warp *warp : unfinished)
      progressed |= runWarp(*warp);
    if (!progressed)
      reportDeadlock();
    if (std::erase_if(unfinished, [](Warp *warp) { return !warp->live; }))
      for (unsigned barrierId = 0; barrierId < barriers.size(); ++barrierId)
        releaseIfComplete(barrierId);
  }
  for (Warp &warp : warps)
    warp.completeCopies(allLanes, /*kept=*/-1);
}

static void join(VectorClock &into, const VectorClock &other) {
  for (unsigned i = 0; i < maxWarps; ++i)
    into[i] = std::max(into[i], other[i]);
}

void Block::arrive(Warp &warp, unsigned barrierId, unsigned threads,
                   LaneMask votes) {
  if (barrierId >= barriers.size())
    fail(Status::IllegalInstruction, "there is no barrier ", barrierId);
  if (threads % warpSize)
    fail(Status::IllegalInstruction, "a barrier's thread count, ", threads,
         ", must be a multiple of 32");
  Barrier &barrier = barriers[barrierId];
  if (barrier.arrivedWarps++ && barrier.threads != threads)
    fail(Status::IllegalInstruction, "warps disagree on the size of barrier ",
         barrierId);
  barrier.threads = threads;
  barrier.votesFor += std::popcount(warp.live & votes);
  barrier.votesAgainst += std::popcount(warp.live & ~votes);
  warp.synchronize(allLanes);
  join(barrier.seen, warp.seen);
  releaseIfComplete(barrierId);
}

void Block::releaseIfComplete(unsigned barrierId) {
  Barrier &barrier = barriers[barrierId];
  if (!barrier.arrivedWarps)
    return;
  size_t expected = barrier.threads / warpSize;
  // Warps that have exited count as having arrived at a whole block's barrier.
  if (expected == 0 || expected == warps.size()) {
    expected = 0;
    for (Warp &warp : warps) {
      if (warp.live)
        ++expected;
      else
        barrier.seen[warp.index] = warp.clock + 1;
    }
  }
  if (barrier.arrivedWarps < expected)
    return;
  votesFor = barrier.votesFor;
  votesAgainst = barrier.votesAgainst;
  for (Warp &warp : warps) {
    if (warp.barrier != barrierId)
      continue;
    warp.barrier.reset();
    join(warp.seen, barrier.seen);
    if (warp.current->inner)
      warp.current->inner(warp, *warp.current, warp.live);
  }
  barrier = {};
}

void runGrid(Launch &launch, GlobalMemory &global, std::mt19937_64 &random) {
  // A stride coprime to the count visits every block once, with no table.
  uint64_t count = launch.grid.count(), next = random() % count, stride;
  do
    stride = random() % count;
  while (std::gcd(stride, count) != 1);
  Block block(launch, global, random);
  for (uint64_t done = 0; done < count; ++done) {
    block.run(launch.grid.locate(next));
    next = (next + stride) % count;
  }
}

} // namespace moe::emulator
