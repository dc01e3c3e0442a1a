// Runs a warp's paths, and routes its memory accesses.

#include "Machine/Warp.h"

#include "Machine/Block.h"

#include <algorithm>
#include <cstring>

namespace moe::emulator {

Warp::Warp(Block &block, unsigned index)
    : block(block), index(index), kernel(*block.launch.kernel),
      slots(new SlotValue[kernel.slots.size()]),
      localMemory(size_t(kernel.localBytes) * warpSize) {}

void Warp::start(Clock now) {
  uint64_t threads = block.launch.block.count() - uint64_t(index) * warpSize;
  live = threads >= warpSize ? allLanes : ~(allLanes << threads);
  ready = {{0, live}};
  initializedSlots = steps = stepsAtRetry = 0;
  clock = now;
  seen.fill(now);
  committedGroups.fill(0);
  fillWithPoison(localMemory.data(), localMemory.size());
}

void Warp::initializeSlots(uint32_t end) {
  for (; initializedSlots < end; ++initializedSlots) {
    Slot slot = kernel.slots[initializedSlots];
    Lanes<uint32_t> &values = slots[initializedSlots].lanes;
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
    const Instruction &instruction = *(current = &code[running.pc++]);
    if (instruction.slotsEnd > initializedSlots)
      initializeSlots(instruction.slotsEnd);
    LaneMask lanes = running.lanes;
    if (instruction.guard)
      lanes &= test(*instruction.guard, instruction.negateGuard);
    ++steps;
    if (lanes)
      instruction.execute(*this, instruction, lanes);
  } while (running.pc < joinPc && steps < stop);
}

bool Warp::run(unsigned budget) {
  uint64_t first = steps, stop = steps + budget;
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
  if (steps > block.launch.stepLimit)
    fail(Status::LaunchTimeout, "hang: the warp is still running after ",
         block.launch.stepLimit, " instructions (see --step-limit)");
  return steps != first;
}

std::string Warp::describeWait() const {
  if (barrier)
    return concat("warp ", index, " waits at line ", getLine(), " for barrier ",
                  *barrier);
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

void Warp::synchronize(LaneMask members) {
  clock = block.tick();
  if (!(live & ~members)) {
    seen[index] = clock;
    return;
  }
  Lanes<Clock> joined{};
  forEachLane(members, [&](unsigned member) {
    for (unsigned i = 0; i < warpSize; ++i)
      joined[i] = std::max(joined[i], seenOfLane[member][i]);
    joined[member] = clock;
  });
  forEachLane(members, [&](unsigned member) { seenOfLane[member] = joined; });
}

bool Warp::isAfterLanes(Clock time, LaneMask lanes) const {
  bool result = true;
  forEachLane(lanes & ~(1u << lane), [&](unsigned other) {
    result &= time < seenOfLane[lane][other];
  });
  return result;
}

std::byte *Warp::accessUnshared(Space space, uint64_t address, unsigned size) {
  if (space == Space::Global || space == Space::Const)
    return block.global.access(address, size);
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
  return space == Space::Shared ? block.shared.read(*this, address, size)
                                : accessUnshared(space, address, size);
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
  if (space == Space::Shared)
    block.shared.write(*this, address, size, value);
  else
    std::memcpy(accessUnshared(space, address, size), value, size);
}

std::byte *Warp::accessAtomically(Space space, uint64_t address,
                                  unsigned size) {
  checkAlignment(address, size);
  resolveGeneric(space, address);
  checkWritable(space);
  return space == Space::Shared
             ? block.shared.accessAtomically(*this, address, size)
             : accessUnshared(space, address, size);
}

void Warp::completeCopies(LaneMask lanes, int64_t kept) {
  std::erase_if(copies, [&](AsyncCopy &copy) {
    if (!(lanes >> copy.lane & 1) ||
        copy.group + kept >= committedGroups[copy.lane])
      return false;
    if (copy.source)
      std::memcpy(copy.value.data(), copy.source, copy.sourceSize);
    std::memcpy(block.shared.endAsyncWrite(*this, copy.destination, copy.size),
                copy.value.data(), copy.size);
    return true;
  });
}

} // namespace moe::emulator
