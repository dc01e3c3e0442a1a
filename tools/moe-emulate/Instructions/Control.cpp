// Branches, barriers, and the instructions that lanes execute together.

#include "Instructions/Lanewise.h"
#include "Machine/Block.h"

namespace moe::emulator {
namespace {

void branch(Statement &s) {
  s.accept("uni");
  s.label();
  s.instruction.execute = [](Warp &warp, const Instruction &instruction,
                             LaneMask lanes) {
    warp.branch(lanes, instruction.literals[0]);
  };
}

void executeIndexedBranch(Warp &warp, const Instruction &instruction,
                          LaneMask lanes) {
  forEachValue(warp, instruction.operands[0], lanes,
               [&](uint64_t index, LaneMask group) {
                 if (index >= instruction.literals.size())
                   fail(Status::IllegalInstruction, "branch index ", index,
                        " is past the end of its table");
                 warp.branch(group, instruction.literals[index]);
               });
}

void indexedBranch(Statement &s) {
  s.require("idx");
  s.accept("uni");
  s.input(b32);
  s.label();
  s.instruction.execute = executeIndexedBranch;
}

void leave(Statement &s) {
  s.accept("uni");
  s.instruction.execute = [](Warp &warp, const Instruction &, LaneMask lanes) {
    warp.exit(lanes);
  };
}

void trap(Statement &s) {
  s.instruction.execute = [](Warp &warp, const Instruction &, LaneMask lanes) {
    warp.lane = std::countr_zero(lanes);
    fail(Status::LaunchFailed, "trap");
  };
}

void nanosleep(Statement &s) {
  s.require("u32");
  s.input(b32);
  s.instruction.execute = doNothing;
}

/// Calls `visit(members, lanes)` for each group of lanes that name the same
/// member mask, which is the last operand.
template <typename Visit>
void forEachGroup(Warp &warp, const Instruction &instruction, LaneMask lanes,
                  Visit visit) {
  forEachValue(warp, instruction.operands.back(), lanes,
               [&](LaneMask members, LaneMask group) {
                 if (LaneMask strays = group & ~members) {
                   warp.lane = std::countr_zero(strays);
                   fail(Status::IllegalInstruction,
                        "the thread is not in its member mask ", Hex{members});
                 }
                 visit(members, group);
               });
}

void executeWarpBarrier(Warp &warp, const Instruction &instruction,
                        LaneMask lanes) {
  forEachGroup(warp, instruction, lanes, [&](LaneMask members, LaneMask group) {
    if (warp.meet(group, members))
      warp.order.synchronize(members);
  });
}

enum BarrierKind { Sync, Arrive, CountVotes, AllVote, AnyVote };

/// The last three operands are the barrier, its size and a vote.
template <bool isAligned>
void executeBarrier(Warp &warp, const Instruction &instruction,
                    LaneMask lanes) {
  if (!(isAligned ? warp.converge(lanes, allLanes)
                  : warp.meet(lanes, allLanes)))
    return;
  auto inputs = instruction.operands.end() - 3;
  unsigned lane = warp.lane = std::countr_zero(lanes);
  unsigned id = warp.get(inputs[0], lane);
  if (instruction.modifiers.mode != Arrive)
    warp.sleep(id);
  warp.block.arrive(warp, id, warp.get(inputs[1], lane),
                    warp.test(inputs[2], instruction.modifiers.negate));
}

void deliverVotes(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  unsigned kind = instruction.modifiers.mode;
  uint32_t result = kind == CountVotes ? warp.block.votesFor
                    : kind == AllVote  ? warp.block.votesAgainst == 0
                                       : warp.block.votesFor != 0;
  broadcast(warp, instruction.operands[0], lanes, result);
}

void blockBarrier(Statement &s, bool isAligned) {
  s.accept("cta");
  bool hasVote = s.accept("red");
  unsigned kind = s.modifiers.mode = hasVote
                                         ? CountVotes + s.require("popc and or")
                                         : s.require("sync arrive");
  if (hasVote) {
    s.output(s.takeType(kind == CountVotes ? "u32" : "pred"));
    s.instruction.inner = deliverVotes;
  }
  s.input(b32);
  s.countOperandsLeft() > hasVote ? s.input(b32) : s.implicit(0);
  hasVote ? s.condition() : s.implicit(0);
  s.instruction.execute =
      isAligned || kind != Sync ? executeBarrier<true> : executeBarrier<false>;
}

void bar(Statement &s) {
  if (!s.accept("warp"))
    return blockBarrier(s, /*isAligned=*/true);
  s.require("sync");
  s.input(b32);
  s.instruction.execute = executeWarpBarrier;
}

/// Runs `inner` for each group of lanes, once all its members are here.
void executeCollective(Warp &warp, const Instruction &instruction,
                       LaneMask lanes) {
  forEachGroup(warp, instruction, lanes, [&](LaneMask members, LaneMask group) {
    if (warp.converge(group, members))
      instruction.inner(warp, instruction, group);
  });
}

/// Finishes decoding an instruction that ends in a member mask.
void collective(Statement &s, Executor executeGroup) {
  s.require("sync");
  s.input(b32);
  s.instruction.inner = executeGroup;
  s.instruction.execute = executeCollective;
}

void executeShuffle(Warp &warp, const Instruction &instruction,
                    LaneMask lanes) {
  enum { Up, Down, Butterfly, Index };
  unsigned mode = instruction.modifiers.mode;
  Source<uint32_t> a(warp, instruction, 2), b(warp, instruction, 3),
      c(warp, instruction, 4);
  Lanes<int> from;
  Lanes<bool> isInRange;
  for (int lane = 0; lane < int(warpSize); ++lane) {
    int offset = b[lane] & 31, segment = c[lane] >> 8 & 31;
    int first = lane & segment, limit = first | (c[lane] & 31 & ~segment);
    int source = mode == Up          ? lane - offset
                 : mode == Down      ? lane + offset
                 : mode == Butterfly ? lane ^ offset
                                     : first | (offset & ~segment);
    isInRange[lane] = mode == Up ? source >= limit : source <= limit;
    from[lane] = isInRange[lane] ? source : lane;
  }
  assign(warp, instruction.operands[0], lanes, [&](unsigned lane) {
    return lanes >> from[lane] & 1 ? a[from[lane]] : poison;
  });
  assign(warp, instruction.operands[1], lanes,
         [&](unsigned lane) { return isInRange[lane]; });
}

void shuffle(Statement &s) {
  s.modifiers.mode = s.require("up down bfly idx");
  s.output(s.takeType("b32"));
  s.secondOutput();
  for (int i = 0; i < 3; ++i)
    s.input(b32);
  collective(s, executeShuffle);
}

void vote(Statement &s) {
  enum { All, Any, Uniform, Ballot };
  s.modifiers.mode = s.require("all any uni ballot");
  s.output(s.takeType(s.modifiers.mode == Ballot ? "b32" : "pred"));
  s.condition();
  collective(s, [](Warp &warp, const Instruction &instruction, LaneMask lanes) {
    const Modifiers &m = instruction.modifiers;
    LaneMask yes = lanes & warp.test(instruction.operands[1], m.negate);
    uint32_t results[] = {yes == lanes, yes != 0, yes == lanes || !yes, yes};
    broadcast(warp, instruction.operands[0], lanes, results[m.mode]);
  });
}

void match(Statement &s) {
  s.modifiers.mode = s.require("any all");
  s.output(b32);
  s.secondOutput();
  s.input(s.takeType("b32 b64"));
  collective(s, [](Warp &warp, const Instruction &instruction, LaneMask lanes) {
    const std::vector<Register> &operands = instruction.operands;
    forEachValue(warp, operands[2], lanes, [&](uint64_t, LaneMask same) {
      bool isMatch = !instruction.modifiers.mode || same == lanes;
      broadcast(warp, operands[0], same, isMatch ? same : 0);
      broadcast(warp, operands[1], same, isMatch);
    });
  });
}

void reduce(Statement &s) {
  s.modifiers.mode = s.require("add min max and or xor");
  s.modifiers.type = s.takeType(s.modifiers.mode < 3 ? "u32 s32" : "b32");
  s.output(b32);
  s.input(b32);
  collective(s, [](Warp &warp, const Instruction &instruction, LaneMask lanes) {
    const Modifiers &m = instruction.modifiers;
    std::optional<int64_t> total;
    forEachLane(lanes, [&](unsigned lane) {
      int64_t b = extend(warp.get(instruction.operands[1], lane), m.type);
      int64_t a = total.value_or(0);
      int64_t results[] = {a + b, std::min(a, b), std::max(a, b),
                           a & b, a | b,          a ^ b};
      total = total ? results[m.mode] : b;
    });
    broadcast(warp, instruction.operands[0], lanes, *total);
  });
}

void elect(Statement &s) {
  s.requireTarget(90);
  s.output(b32);
  if (!s.secondOutput())
    s.error("expected a predicate");
  collective(s, [](Warp &warp, const Instruction &instruction, LaneMask lanes) {
    unsigned leader = std::countr_zero(lanes);
    broadcast(warp, instruction.operands[0], lanes, leader);
    assign(warp, instruction.operands[1], lanes,
           [=](unsigned lane) { return lane == leader; });
  });
}

void activeMask(Statement &s) {
  s.output(s.takeType("b32"));
  s.instruction.execute = [](Warp &warp, const Instruction &instruction,
                             LaneMask lanes) {
    broadcast(warp, instruction.operands[0], lanes, lanes);
  };
}

} // namespace

InstructionTable getControlInstructions() {
  return {
      {"activemask", activeMask},
      {"bar", bar},
      {"barrier", [](Statement &s) { blockBarrier(s, s.accept("aligned")); }},
      {"bra", branch},
      {"brx", indexedBranch},
      {"elect", elect},
      {"exit", leave},
      {"match", match},
      {"nanosleep", nanosleep},
      {"redux", reduce},
      {"ret", leave},
      {"shfl", shuffle},
      {"trap", trap},
      {"vote", vote},
  };
}

} // namespace moe::emulator
