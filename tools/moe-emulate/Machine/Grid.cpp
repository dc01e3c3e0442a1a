// Schedules the blocks of a launch.

#include "Machine/Grid.h"

#include "Machine/Block.h"

#include <numeric>
#include <set>

namespace moe::emulator {

uint64_t Launch::countResidentBlocks(const Settings &settings) const {
  const Architecture &architecture = settings.architecture;
  // Each block also takes 1 KiB of shared memory for the system.
  unsigned sharedBytes = kernel->staticSharedBytes + dynamicSharedBytes + 1024;
  unsigned threads = countWarps() * warpSize;
  unsigned registers = kernel->setsRegisters ? kernel->getEntryRegisters() : 1;
  return uint64_t(settings.multiprocessors) *
         std::min({unsigned(architecture.blocksPerMultiprocessor),
                   architecture.threadsPerMultiprocessor / threads,
                   ((architecture.sharedKiBPerBlock + 1) << 10) / sharedBytes,
                   registersPerMultiprocessor / (registers * threads)});
}

Grid::Grid(Launch &launch, const Settings &settings, GlobalMemory &memory,
           std::mt19937_64 &random, RunningKernels &running, Effects &effects)
    : launch(launch), settings(settings), memory(memory), random(random),
      running(running), effects(effects) {
  if (launch.isCooperative || launch.kernel->hasStrongGlobalAccess)
    history.emplace();
  if (settings.architecture.capability >= 90)
    footprint = std::make_shared<Footprint>(launch.kernel->name);
  // A stride coprime to the count visits every block once, with no table.
  uint64_t count = launch.grid.count();
  firstBlock = random() % count;
  do
    blockStride = random() % count;
  while (std::gcd(blockStride, count) != 1);
}

Dim3 Grid::getBlockId(uint64_t serial) const {
  return launch.grid.locate((firstBlock + __uint128_t(serial) * blockStride) %
                            launch.grid.count());
}

void Grid::watch(const Warp &warp, const Access &access, uint64_t address,
                 uint64_t size) {
  if (!warp.order.getView(warp.lane).followsGridWait)
    for (const auto &earlier : running)
      earlier->check(warp, access, address, size);
  if (footprint)
    footprint->add(access, address, size);
  if (history)
    history->add(warp, access, address, size);
}

void Grid::reportDeadlock(const Blocks &resident, uint64_t unstarted) const {
  constexpr size_t mostShown = 4;
  std::string cause = "deadlock";
  if (unstarted && history)
    cause += concat(", with ", resident.size(),
                    " blocks resident and no room for the other ", unstarted);
  std::set<std::string> shown;
  for (const auto &block : resident) {
    std::string waits = block->describeWaits();
    if (shown.size() < mostShown && shown.insert(waits).second)
      cause += concat("\n in block ", block->id, ":", waits);
  }
  resident.front()->reportStall(cause);
}

void Grid::runBlocks() {
  // A spin may give up or move on by itself, so it gets many turns.
  constexpr unsigned patience = 500;
  // Blocks that cannot communicate may as well run one at a time.
  uint64_t room = history ? launch.countResidentBlocks(settings) : 1;
  uint64_t count = launch.grid.count(), started = 0;
  Blocks resident;
  std::unique_ptr<Block> spare;
  for (unsigned idleTurns = 0; started < count || !resident.empty();) {
    ++idleTurns;
    auto takeTurn = [&](std::unique_ptr<Block> &block) {
      if (block->run(8 + random() % 64))
        idleTurns = 0;
      if (block->isFinished())
        spare = std::move(block);
    };
    std::ranges::shuffle(resident, random);
    std::ranges::for_each(resident, takeTurn);
    std::erase(resident, nullptr);
    while (started < count && resident.size() < room) {
      auto block = spare ? std::move(spare) : std::make_unique<Block>(*this);
      block->start(started++);
      takeTurn(block);
      if (block)
        resident.push_back(std::move(block));
    }
    if (idleTurns > patience)
      reportDeadlock(resident, count - started);
  }
}

void Grid::run() {
  if (!launch.mayStartEarly)
    running.clear();
  runBlocks();
  if (!triggersBeforeWait)
    running.clear();
  if (footprint)
    running.push_back(footprint);
}

} // namespace moe::emulator
