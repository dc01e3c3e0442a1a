// Runs a warp's paths, and routes its memory accesses.

#include "Machine/Warp.h"

#include "Machine/Block.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace moe::emulator {

Warp::Warp(Block &block, unsigned index)
    : block(block), index(index), order(*this, index),
      kernel(*block.launch.kernel), slots(new SlotValue[kernel.slots.size()]),
      localMemory(size_t(kernel.localBytes) * warpSize) {}

void Warp::start() {
  uint64_t threads = block.launch.block.count() - uint64_t(index) * warpSize;
  live = threads >= warpSize ? allLanes : ~(allLanes << threads);
  ready = {{0, live}};
  isReached.assign(kernel.code.size(), false);
  isInitialized.assign(kernel.slots.size(), false);
  steps = stepsAtRetry = stepsAtWait = triggered = 0;
  order.reset();
  polls.clear();
  copies.clear();
  committedGroups.fill(0);
  bulkStores.clear();
  if (kernel.hasWgmma)
    wgmmaRegisters.emplace(kernel.slots.size());
  registerCount = kernel.getEntryRegisters();
  fillWithPoison(localMemory.data(), localMemory.size());
}

void Warp::initialize(Register r) {
  for (uint32_t number = r.slot; number <= r.slot + r.isWide; ++number) {
    if (std::exchange(isInitialized[number], true))
      continue;
    if (wgmmaRegisters)
      wgmmaRegisters->initialize(number);
    Slot slot = kernel.slots[number];
    Lanes<uint32_t> &values = slots[number].lanes;
    values.fill(slot.value);
    if (slot.compute)
      for (unsigned i = 0; i < warpSize; ++i)
        values[i] = slot.compute(*this, i, slot.value);
  }
}

LaneMask Warp::test(Register r, bool negate) {
  const Lanes<uint32_t> &values = low(r);
  LaneMask lanes = 0;
  for (unsigned i = 0; i < warpSize; ++i)
    lanes |= (values[i] & 1) << i;
  return negate ? ~lanes : lanes;
}

void Warp::addPath(std::vector<Path> &paths, Path path) {
  auto place =
      std::ranges::lower_bound(paths, path.pc, std::greater(), &Path::pc);
  if (place != paths.end() && place->pc == path.pc)
    place->lanes |= path.lanes;
  else if (path.lanes)
    paths.insert(place, path);
}

void Warp::runPath(uint64_t stop) {
  const Instruction *code = kernel.code.data();
  do {
    const Instruction &instruction = *(current = &code[running.pc]);
    if (!std::exchange(isReached[running.pc++], true)) {
      for (Register operand : instruction.operands)
        initialize(operand);
      if (instruction.guard)
        initialize(*instruction.guard);
    }
    LaneMask lanes = running.lanes;
    if (instruction.guard)
      lanes &= test(*instruction.guard, instruction.negateGuard);
    ++steps;
    if (!lanes)
      continue;
    if (wgmmaRegisters && instruction.role != Instruction::Wgmma)
      wgmmaRegisters->use(instruction);
    instruction.execute(*this, instruction, lanes);
  } while (running.pc < joinPc && steps < stop);
}

bool Warp::run(unsigned budget) {
  uint64_t first = steps, stop = steps + budget;
  for (; !spinning.empty(); spinning.pop_back())
    addPath(ready, spinning.back());
  while (!barrier && steps < stop) {
    if (ready.empty()) {
      // Waiting lanes try again, unless nothing has happened since last time.
      if (waiting.empty() || steps == stepsAtRetry)
        break;
      stepsAtRetry = steps;
      std::swap(ready, waiting);
    }
    running = ready.back();
    ready.pop_back();
    joinPc = ready.empty() ? ~0u : ready.back().pc;
    lane = std::countr_zero(running.lanes);
    runPath(stop);
    addPath(ready, running);
  }
  if (uint64_t limit = block.grid.settings.stepLimit; steps > limit)
    fail(Status::LaunchTimeout, "hang: the warp is still running after ", limit,
         " instructions (see --step-limit)");
  // No loop that merely waits is this long.
  constexpr unsigned longestSpin = 512;
  if (steps != first && steps - stepsAtWait > longestSpin)
    block.noteProgress();
  if (barrier || !spinning.empty())
    stepsAtWait = steps;
  return steps != first;
}

std::string Warp::describeWait() const {
  if (barrier)
    return concat("warp ", index, " waits at line ", getLine(), " for ",
                  barrier == warpgroupBarrier ? "the rest of its warpgroup"
                                              : concat("barrier ", *barrier));
  if (!spinning.empty() || !ready.empty())
    return concat("warp ", index, " spins at line ", spinLine,
                  awaited ? " on " + awaited->describe()
                  : current->role == Instruction::RegisterRequest
                      ? " for registers that no setmaxnreg.dec has freed"
                      : "");
  std::string text;
  for (Path path : waiting)
    text += concat(text.empty() ? "" : "; ", "lanes ", Hex{path.lanes},
                   " of warp ", index, " wait at line ",
                   kernel.code[path.pc].line, " for other lanes");
  return text;
}

void Warp::leave(LaneMask lanes) {
  running.lanes &= ~lanes;
  joinPc = 0;
}

void Warp::branch(LaneMask lanes, uint32_t target) {
  if (lanes == running.lanes) {
    running.pc = target;
    return;
  }
  addPath(ready, {target, lanes});
  leave(lanes);
}

void Warp::exit(LaneMask lanes) {
  block.trigger(*this, lanes);
  block.noteProgress();
  live &= ~lanes;
  leave(lanes);
}

bool Warp::converge(LaneMask lanes, LaneMask members) {
  if (!(members & live & ~lanes))
    return true;
  // Waiting is not progress. Several groups of lanes may wait in one step.
  steps -= lanes == running.lanes;
  addPath(waiting, {uint32_t(current - kernel.code.data()), lanes});
  leave(lanes);
  return false;
}

bool Warp::meet(LaneMask lanes, LaneMask members) {
  auto getPeers = [&](Path path) {
    return kernel.code[path.pc].execute == current->execute
               ? path.lanes & members
               : 0;
  };
  LaneMask elsewhere = 0;
  for (Path path : waiting)
    elsewhere |= getPeers(path);
  if (!converge(lanes, members & ~elsewhere))
    return false;
  for (Path &path : waiting) {
    addPath(ready, {path.pc + 1, getPeers(path)});
    path.lanes &= ~getPeers(path);
    joinPc = 0;
  }
  std::erase_if(waiting, [](Path path) { return !path.lanes; });
  return true;
}

void Warp::sleep(unsigned barrierId) {
  barrier = barrierId;
  joinPc = 0;
}

void Warp::spin(LaneMask lanes, bool repeats) {
  addPath(spinning, {running.pc - repeats, lanes});
  leave(lanes);
  spinLine = getLine();
  awaited = nullptr;
  block.noteSpin();
}

void Warp::poll(LaneMask lanes, uint64_t digest) {
  auto [last, isFirst] = polls.try_emplace(current, digest);
  if (!isFirst && std::exchange(last->second, digest) == digest)
    spin(lanes);
}

std::byte *Warp::accessUnshared(Access::Kind kind, Space space,
                                uint64_t address, unsigned size) {
  if (space == Space::Global || space == Space::Const)
    return block.grid.access(*this, makeAccess(kind), address, size);
  bool isLocal = space == Space::Local;
  size_t limit = isLocal ? kernel.localBytes : block.launch.parameters.size();
  if (size > limit || address > limit - size)
    fail(Status::IllegalAddress, "out-of-bounds access of ", size,
         " bytes at offset ", int64_t(address), " of ", limit, " bytes of ",
         isLocal ? "local memory" : "parameters");
  return isLocal ? &localMemory[lane * limit + address]
                 : &block.launch.parameters[address];
}

const std::byte *Warp::load(Space space, uint64_t address, unsigned size) {
  checkAlignment(address, size);
  resolveGeneric(space, address);
  return space == Space::Shared
             ? block.shared.read(*this, address, size)
             : accessUnshared(Access::Read, space, address, size);
}

static void checkWritable(Space space) {
  if (space == Space::Param || space == Space::Const)
    fail(Status::IllegalAddress, "write to read-only memory");
}

void Warp::store(Space space, uint64_t address, unsigned size,
                 const std::byte *value) {
  checkAlignment(address, size);
  resolveGeneric(space, address);
  checkWritable(space);
  if (space == Space::Shared) {
    if (block.shared.write(*this, address, size, value))
      block.noteProgress();
    return;
  }
  bool repeats =
      space == Space::Global && block.grid.history &&
      !std::memcmp(block.grid.memory.access(address, size), value, size);
  std::memcpy(accessUnshared(repeats ? Access::RepeatedWrite : Access::Write,
                             space, address, size),
              value, size);
  block.noteProgress();
}

std::byte *Warp::accessStrongly(Access::Kind kind, Space space,
                                uint64_t address, unsigned size) {
  checkAlignment(address, size);
  resolveGeneric(space, address);
  if (kind != Access::StrongRead)
    checkWritable(space);
  return space == Space::Shared
             ? block.shared.accessAtomically(*this, address, size)
             : accessUnshared(kind, space, address, size);
}

} // namespace moe::emulator
