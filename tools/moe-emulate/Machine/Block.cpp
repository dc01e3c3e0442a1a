// Schedules warps and asynchronous work, and implements barriers.

#include "Machine/Block.h"

#include <algorithm>
#include <utility>

namespace moe::emulator {

Block::Block(Grid &grid)
    : grid(grid), launch(grid.launch),
      shared(*launch.kernel, launch.dynamicSharedBytes) {
  warps.reserve(launch.countWarps()); // Warps must not move.
  for (unsigned index = 0; index < launch.countWarps(); ++index)
    warps.emplace_back(*this, index);
  for (unsigned thread = 0; thread < warps.size() * warpSize; ++thread)
    threadIds.push_back(launch.block.locate(thread));
}

void Block::start(uint64_t blockSerial) {
  serial = blockSerial;
  id = grid.getBlockId(serial);
  shared.reset();
  releases.clear();
  barriers.fill({});
  memoryBarriers.clear();
  now = 1;
  agents = getWarpgroupAgent(warps.back()) + 1;
  spareRegisters = 0;
  waitsBeforeTrigger = false;
  for (Warp &warp : warps) {
    warp.start();
    unfinished.push_back(&warp);
  }
}

Block::Place Block::getPlace(const Warp &warp) {
  return {warp.index * warpSize + warp.lane, warp.getLine()};
}

void Block::report(Place place, const Fault &fault) const {
  fail(fault.status, "kernel '", launch.kernel->name, "', block ", id,
       ", thread ", threadIds[place.thread], ", PTX line ", place.line, ": ",
       fault.what());
}

std::string Block::describeWaits() const {
  std::string text;
  for (const Warp &warp : warps)
    if (warp.live)
      text += "\n  " + warp.describeWait();
  return text;
}

void Block::reportStall(const std::string &cause) const {
  report(getPlace(*unfinished.front()), Fault(Status::LaunchTimeout, cause));
}

/// Returns whether any could run.
bool Block::runWarps() {
  // Slices are long enough to keep the warp's registers in cache, and end so
  // that warps interleave.
  constexpr unsigned longestSlice = 8192;
  std::ranges::shuffle(unfinished, grid.random);
  bool hasRun = false;
  for (Warp *warp : unfinished) {
    try {
      hasRun |= warp->run(1 + grid.random() % longestSlice);
    } catch (const Fault &fault) {
      report(getPlace(*warp), fault);
    }
  }
  if (std::erase_if(unfinished, [](Warp *warp) { return !warp->live; }))
    for (unsigned barrierId = 0; barrierId < barriers.size(); ++barrierId)
      releaseIfComplete(barrierId);
  return hasRun;
}

bool Block::run(unsigned rounds) {
  bool hasEverProgressed = false;
  unsigned idleRounds = 0;
  for (; rounds && idleRounds < 2 && !isFinished(); --rounds) {
    hasProgressed = hasSpun = false;
    ++round;
    bool hasRun = runWarps();
    for (size_t i = deferred.size(); i--;)
      if (deferred[i].dueRound <= round)
        complete(i);
    bool isIdle = !hasProgressed && (hasSpun || !hasRun);
    if (isIdle && !deferred.empty())
      complete(grid.settings.completion == Completion::Late
                   ? 0
                   : grid.random() % deferred.size());
    hasEverProgressed |= hasProgressed;
    idleRounds = hasProgressed ? 0 : idleRounds + isIdle;
  }
  if (isFinished())
    finish();
  return hasEverProgressed || !idleRounds;
}

bool Block::completesEarly() {
  Completion completion = grid.settings.completion;
  return completion == Completion::Mixed ? grid.random() % 3 == 0
                                         : completion == Completion::Early;
}

void Block::defer(Warp &warp, std::function<void()> complete) {
  noteProgress();
  if (completesEarly())
    return complete();
  bool isLate =
      grid.settings.completion == Completion::Late || grid.random() % 2;
  deferred.push_back({std::move(complete),
                      isLate ? UINT64_MAX : round + grid.random() % 16,
                      getPlace(warp)});
}

void Block::complete(size_t deferredIndex) {
  Deferred work = std::move(deferred[deferredIndex]);
  deferred.erase(deferred.begin() + deferredIndex);
  noteProgress();
  try {
    work.complete();
  } catch (const Fault &fault) {
    report(work.place, fault);
  }
}

void Block::checkWaitedFor(const std::optional<Access> &copy) const {
  if (!copy)
    return;
  for (const Warp &warp : warps)
    for (unsigned lane = 0; lane < warpSize; ++lane)
      if (warp.order.sees(lane, *copy))
        return;
  report(
      {copy->warp * warpSize + std::countr_zero(copy->lanes), copy->line},
      Fault(Status::LaunchFailed,
            concat("missing wait: the block exits while this ", copy->getName(),
                   " of its shared memory may still be in flight")));
}

void Block::finish() {
  while (!deferred.empty())
    complete(0);
  for (auto &[address, barrier] : memoryBarriers)
    checkWaitedFor(barrier.lastBulkLoad);
  for (Warp &warp : warps) {
    for (auto &[lane, stores] : warp.bulkStores) {
      checkWaitedFor(stores.lastRead);
      stores.writeBefore(tick());
    }
  }
  grid.triggersBeforeWait |= !waitsBeforeTrigger;
}

// The block triggers with its last thread, so one thread that has waited by
// then is enough.
void Block::trigger(Warp &warp, LaneMask lanes) {
  if (launch.mayStartEarly)
    forEachLane(lanes & ~warp.triggered, [&](unsigned lane) {
      waitsBeforeTrigger |= warp.order.getView(lane).followsGridWait;
    });
  warp.triggered |= lanes;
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
  warp.order.synchronize(allLanes);
  warp.order.release(allLanes, barrier.arrived);
  releaseIfComplete(barrierId);
}

void Block::releaseIfComplete(unsigned barrierId) {
  Barrier &barrier = barriers[barrierId];
  if (!barrier.arrivedWarps)
    return;
  size_t expected = barrier.threads / warpSize;
  // Warps that have exited count as having arrived at a whole block's barrier.
  bool isWholeBlock = expected == 0 || expected == warps.size();
  if (isWholeBlock)
    expected = std::ranges::count_if(warps, std::identity(), &Warp::live);
  if (barrier.arrivedWarps < expected)
    return;
  for (Warp &warp : warps)
    if (isWholeBlock && !warp.live)
      warp.order.release(allLanes, barrier.arrived);
  votesFor = std::exchange(barrier.votesFor, 0);
  votesAgainst = std::exchange(barrier.votesAgainst, 0);
  for (Warp &warp : warps) {
    if (warp.barrier != barrierId)
      continue;
    warp.barrier.reset();
    warp.order.acquire(allLanes, barrier.arrived);
    if (warp.current->inner)
      warp.current->inner(warp, *warp.current, warp.live);
  }
  barrier.arrivedWarps = 0;
  barrier.arrived.clear();
}

std::span<Warp> Block::gatherWarpgroup(Warp &warp) {
  unsigned first = warp.index / warpgroupSize * warpgroupSize;
  if (first + warpgroupSize > warps.size())
    fail(Status::IllegalInstruction, "the block ends within this warpgroup");
  std::span<Warp> group(&warps[first], warpgroupSize);
  warp.sleep(Warp::warpgroupBarrier);
  for (Warp &member : group)
    if (member.barrier != Warp::warpgroupBarrier)
      return {};
  for (Warp &member : group) {
    if (member.current != warp.current)
      fail(Status::IllegalInstruction, "warp ", member.index,
           " of this warpgroup is at line ", member.getLine(), " instead");
    member.barrier.reset();
  }
  noteProgress();
  return group;
}

MemoryBarrier &Block::initializeMemoryBarrier(const Warp &warp,
                                              uint64_t address) {
  shared.markBarrier(warp, address, /*isValid=*/true);
  if (!memoryBarriers.contains(address))
    memoryBarriers.try_emplace(address, addAgent(), shared.getOffset(address));
  return memoryBarriers.at(address);
}

MemoryBarrier &Block::getMemoryBarrier(const Warp &warp, uint64_t address) {
  shared.checkBarrier(warp, address);
  return memoryBarriers.at(address);
}

} // namespace moe::emulator
