// mbarriers, fences and the control of dependent launches.

#include "Instructions/Lanewise.h"
#include "Machine/Block.h"

namespace moe::emulator {
namespace {

/// Calls `visit(barrier, lanes)` for each mbarrier that an operand names.
template <typename Visit>
void forEachBarrier(Warp &warp, const Instruction &instruction,
                    unsigned operand, LaneMask lanes, Visit visit) {
  forEachValue(warp, instruction.operands[operand], lanes,
               [&](uint64_t, LaneMask group) {
                 uint64_t address =
                     getSharedAddress(warp, instruction, operand);
                 visit(warp.block.getMemoryBarrier(warp, address), group);
               });
}

void executeInitialize(Warp &warp, const Instruction &instruction,
                       LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    warp.block
        .initializeMemoryBarrier(warp, getSharedAddress(warp, instruction, 0))
        .initialize(warp.get(instruction.operands[1], lane));
  });
}

void executeInvalidate(Warp &warp, const Instruction &instruction,
                       LaneMask lanes) {
  forEachBarrier(warp, instruction, 0, lanes, [&](MemoryBarrier &, LaneMask) {
    warp.block.shared.markBarrier(warp, getSharedAddress(warp, instruction, 0),
                                  /*isValid=*/false);
  });
}

void executeExpect(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  auto expect = [&](MemoryBarrier &barrier, LaneMask group) {
    forEachLane(group, [&](unsigned lane) {
      barrier.expectBytes(warp.get(instruction.operands[1], lane));
    });
  };
  forEachBarrier(warp, instruction, 0, lanes, expect);
}

/// The last operand counts bytes if Modifiers::mode is set, or else arrivals.
/// The state that an arrival returns is the number of its phase.
void executeArrive(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  auto arrive = [&](MemoryBarrier &barrier, LaneMask group) {
    if (m.semantics.releases)
      warp.order.release(group, barrier.arrived);
    forEachLane(group, [&](unsigned lane) {
      warp.lane = lane;
      uint32_t count = warp.get(instruction.operands[2], lane);
      warp.set(instruction.operands[0], lane, barrier.getPhase());
      if (m.mode)
        barrier.expectBytes(count);
      barrier.arrive(m.mode ? 1 : count);
    });
  };
  forEachBarrier(warp, instruction, 1, lanes, arrive);
  warp.block.noteProgress();
}

/// try_wait may give up at any time, so it is the same as test_wait.
void executeWait(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  auto test = [&](MemoryBarrier &barrier, LaneMask group) {
    LaneMask odd = warp.test(instruction.operands[2], /*negate=*/false);
    LaneMask passed = group & (barrier.getPhase() & 1 ? ~odd : odd);
    assign(warp, instruction.operands[0], group,
           [=](unsigned lane) { return passed >> lane & 1; });
    if (passed && instruction.modifiers.semantics.acquires)
      warp.order.acquire(passed, barrier.completed);
    if (passed != group) {
      warp.spin(group & ~passed);
      warp.awaited = &barrier;
    }
  };
  forEachBarrier(warp, instruction, 1, lanes, test);
}

void arrive(Statement &s) {
  s.takeSemantics({.isStrong = true, .releases = true});
  s.modifiers.mode = s.accept("expect_tx");
  s.output(b64);
  s.address();
  if (s.modifiers.mode || s.countOperandsLeft()) {
    s.requireTarget(90);
    s.input(b32);
  } else {
    s.implicit(1);
  }
  s.instruction.execute = executeArrive;
}

void wait(Statement &s, bool maySuspend) {
  s.takeSemantics({.isStrong = true, .acquires = true});
  s.output(predicate);
  s.address();
  s.input(s.accept("parity") ? b32 : b64);
  if (maySuspend && s.countOperandsLeft())
    s.input(b32);
  s.instruction.execute = executeWait;
}

void memoryBarrier(Statement &s) {
  enum { Initialize, Invalidate, Arrive, Test, Try, Expect };
  unsigned kind = s.require("init inval arrive test_wait try_wait expect_tx");
  if (kind >= Try)
    s.requireTarget(90);
  s.takeSpace();
  s.require("b64");
  if (kind == Arrive)
    return arrive(s);
  if (kind == Test || kind == Try)
    return wait(s, kind == Try);
  if (kind == Expect)
    s.takeSemantics();
  s.address();
  if (kind != Invalidate)
    s.input(b32);
  s.instruction.execute = kind == Initialize   ? executeInitialize
                          : kind == Invalidate ? executeInvalidate
                                               : executeExpect;
}

void executeProxyFence(Warp &warp, const Instruction &instruction,
                       LaneMask lanes) {
  if (instruction.modifiers.space != Space::Global)
    warp.order.fenceProxy(lanes, FencedShared);
  if (instruction.modifiers.space != Space::Shared)
    warp.order.fenceProxy(lanes, FencedGlobal);
}

void executeFence(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  warp.order.fence(lanes, instruction.modifiers.semantics);
}

void fence(Statement &s) {
  if (s.accept("proxy")) {
    s.requireTarget(90);
    s.require("async");
    s.takeSpace();
    s.instruction.execute = executeProxyFence;
  } else if (s.accept("mbarrier_init")) {
    // It matters only between the blocks of a cluster.
    s.requireTarget(90);
    s.require("release");
    s.require("cluster");
    s.instruction.execute = doNothing;
  } else {
    s.takeSemantics({.isStrong = true, .acquires = true, .releases = true});
    s.instruction.execute = executeFence;
  }
}

void executeTrigger(Warp &warp, const Instruction &, LaneMask lanes) {
  warp.block.trigger(warp, lanes);
}

/// Earlier kernels have in fact finished, so this only lifts a ban.
void executeGridWait(Warp &warp, const Instruction &, LaneMask lanes) {
  warp.order.acquire(lanes, View{.followsGridWait = true});
}

void controlDependents(Statement &s) {
  s.requireTarget(90);
  s.instruction.execute =
      s.require("launch_dependents wait") ? executeGridWait : executeTrigger;
}

} // namespace

InstructionTable getSynchronizeInstructions() {
  return {{"fence", fence},
          {"griddepcontrol", controlDependents},
          {"mbarrier", memoryBarrier},
          {"membar", fence}};
}

} // namespace moe::emulator
