// cp.async: small copies from global to shared memory.

#include "Instructions/Lanewise.h"
#include "Machine/Block.h"

#include <cstring>

namespace moe::emulator {
namespace {

/// The destination is off limits until the wait, so all that can be observed is
/// when the source is read: at once, or as late as the wait.
void executeCopy(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  unsigned size = m.count;
  bool isEarly = warp.block.completesEarly();
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    uint64_t to = getAddress(warp, instruction, 0, 0);
    uint64_t from = getAddress(warp, instruction, 1, 1);
    uint32_t sourceSize = warp.get(instruction.operands[2], lane);
    if (m.sourceType == predicate)
      sourceSize = (sourceSize & 1) != m.negate ? 0 : size;
    if (sourceSize > size)
      fail(Status::IllegalInstruction, "cp.async reads ", sourceSize,
           " bytes but writes only ", size);
    checkAlignment(to, size);
    AsyncCopy copy{.destination = uint32_t(to),
                   .group = warp.committedGroups[lane],
                   .lane = uint8_t(lane),
                   .size = uint8_t(size),
                   .sourceSize = uint8_t(sourceSize)};
    if (sourceSize) {
      checkAlignment(from, size);
      const std::byte *source = warp.block.grid.access(
          warp, warp.makeAccess(Access::Read), from, sourceSize);
      if (isEarly)
        std::memcpy(copy.value.data(), source, sourceSize);
      else
        copy.source = source;
    }
    warp.block.shared.beginAsyncWrite(warp, Access::Copy, to, size);
    warp.copies.push_back(copy);
  });
}

void executeCommit(Warp &warp, const Instruction &, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) { ++warp.committedGroups[lane]; });
}

void land(Block &block, AsyncCopy &copy, Agent agent, Clock time) {
  if (copy.source)
    std::memcpy(copy.value.data(), copy.source, copy.sourceSize);
  std::memcpy(
      block.shared.endAsyncWrite(agent, time, copy.destination, copy.size),
      copy.value.data(), copy.size);
}

void executeWait(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  int64_t keptGroups = instruction.literals[0];
  std::erase_if(warp.copies, [&](AsyncCopy &copy) {
    if (!(lanes >> copy.lane & 1) ||
        copy.group + keptGroups >= warp.committedGroups[copy.lane])
      return false;
    land(warp.block, copy, warp.index, warp.order.clock);
    return true;
  });
}

/// Hands each thread's copies over to an mbarrier, at which it arrives when
/// they land. That arrival releases the copies and nothing else.
void executeArrive(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Block &block = warp.block;
  auto arrive = [&](uint64_t, LaneMask group) {
    MemoryBarrier &barrier =
        block.getMemoryBarrier(warp, getSharedAddress(warp, instruction, 0));
    std::vector<AsyncCopy> copies;
    std::erase_if(warp.copies, [&](const AsyncCopy &copy) {
      return group >> copy.lane & 1 && (copies.push_back(copy), true);
    });
    if (!instruction.modifiers.mode)
      barrier.expectArrivals(std::popcount(group));
    block.defer(warp, [&, group, copies = std::move(copies)]() mutable {
      Clock time = block.tick();
      for (AsyncCopy &copy : copies)
        land(block, copy, barrier.agent, time);
      barrier.coverCopies(time);
      forEachLane(group, [&](unsigned) { barrier.arrive(1); });
    });
  };
  forEachValue(warp, instruction.operands[0], lanes, arrive);
}

void arriveAfterCopies(Statement &s) {
  s.require("arrive");
  s.modifiers.mode = s.accept("noinc");
  s.takeSpace();
  s.require("b64");
  s.address();
  s.instruction.execute = executeArrive;
}

void startCopy(Statement &s) {
  bool skipsL1 = s.require("ca cg");
  s.require("shared shared::cta");
  s.require("global");
  bool hasPolicy = s.takeCacheHints();
  s.address();
  s.address();
  unsigned size = s.modifiers.count = s.immediate(16);
  if (size != 16 && (skipsL1 || (size != 4 && size != 8)))
    s.error("cannot copy ", size, " bytes");
  if (s.countOperandsLeft() == hasPolicy) {
    s.implicit(size);
  } else if (s.atPredicate()) {
    s.modifiers.sourceType = predicate;
    s.condition();
  } else {
    s.input(b32);
  }
  if (hasPolicy)
    s.input(b64);
  s.instruction.execute = executeCopy;
}

void copy(Statement &s) {
  s.require("async");
  if (s.accept("bulk")) {
    decodeBulkCopy(s);
  } else if (s.accept("mbarrier")) {
    arriveAfterCopies(s);
  } else if (s.accept("commit_group")) {
    s.instruction.execute = executeCommit;
  } else if (std::optional<unsigned> all = s.choose("wait_group wait_all")) {
    s.instruction.literals = {*all ? -1 : int64_t(s.immediate(1 << 16))};
    s.instruction.execute = executeWait;
  } else {
    startCopy(s);
  }
}

} // namespace

InstructionTable getCopyInstructions() { return {{"cp", copy}}; }

} // namespace moe::emulator
