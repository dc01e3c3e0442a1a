// Sorts the groups in shared memory, and passes claimed numbers through a ring.

#include "OuterQueue.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

static constexpr int numbers = 2, numberBytes = 4;
static constexpr int barrierBytes = 2 * numbers * Barrier::bytes;

// LLVM may widen the loads of a short table to this many bytes, which must not
// take in what other threads write.
static constexpr int widestLoad = 16;
static constexpr int ringBytes =
    llvm::alignTo(barrierBytes + numbers * numberBytes, widestLoad);

static int64_t getFirstRowsBytes(const OuterPlan &plan) {
  return int64_t(llvm::alignTo((plan.experts + 1) * 4, widestLoad));
}

int64_t OuterQueue::getBytes(const OuterPlan &plan) {
  return ringBytes + getFirstRowsBytes(plan) + plan.experts * 2;
}

OuterQueue::OuterQueue(Kernel &kernel, const OuterPlan &plan, Val parts,
                       Ptr memory)
    : kernel(kernel), kb(kernel.kb), plan(plan), parts(parts), memory(memory),
      firstRowOfGroup((memory + ringBytes).as(kb.getI32Type())),
      sortedExperts(firstRowOfGroup.plusBytes(getFirstRowsBytes(plan))
                        .as(kb.getI16Type())) {}

void OuterQueue::reset(Host &host) {
  host.callRuntime("moe_clear", offsetof(MoeAbiCall, clear),
                   {host.getScratch().address, host.kb.i64(1)});
}

Ring OuterQueue::makeRing() const {
  return {kb, memory + barrierBytes, numberBytes, numbers, Barrier{memory}};
}

Val OuterQueue::countRows(Val expert) const {
  Val first = (firstRowOfGroup + expert).load();
  return (firstRowOfGroup + (expert + 1)).load() - first;
}

void OuterQueue::sortGroups() const {
  Val thread = getThreadIndex(kb);
  kb.when(getWarpIndex(kb) < 1, [&] {
    forEachGroup(kernel, plan.op, /*height=*/1, {},
                 [&](const RowTile &group, Val, const Vals &) {
                   (firstRowOfGroup + (group.expert + 1))
                       .store(group.firstRow + group.rows);
                   return Vals();
                 });
  });
  synchronizeBlock(kb);
  kb.forEach({thread, plan.experts, plan.tile.threads}, [&](Val expert) {
    Val own = countRows(expert);
    Vals before = kb.loop(plan.experts, {0}, [&](Val other, const Vals &count) {
      // Of equal groups, the lower number comes first.
      Val isBefore = countRows(other) > own - kb.i32(other < expert);
      return Vals{count[0] + kb.i32(isBefore)};
    });
    (sortedExperts + before[0]).store(expert);
  });
}

void OuterQueue::start() const {
  kb.when(equal(getThreadIndex(kb), 0), [&] {
    makeRing().initialize(1, plan.tile.threads / warpSize);
    firstRowOfGroup.store(0);
  });
  if (plan.op.getCounts())
    sortGroups();
  synchronizeBlock(kb);
}

RowTile OuterQueue::findGroupAt(Val place) const {
  if (!plan.op.getCounts())
    return findGroup(kernel, plan.op, place);
  Val expert = kb.i32((sortedExperts + place).load());
  return {expert, (firstRowOfGroup + expert).load(), countRows(expert)};
}

void OuterQueue::forEach(Val claims,
                         function_ref<void(const OuterTile &)> visit) const {
  Ring filled = makeRing(), taken = makeRing();
  Type word = kb.getI32Type();
  auto claim = [&](Ptr buffer, Barrier full) {
    onLeader(kb, [&] {
      Ptr counter = kernel.pass(kernel.host.getScratch()).as(word);
      buffer.as(word).store(getBlockCount(kb) + incrementAtomically(counter));
      full.arrive();
    });
  };
  Val all = parts * (plan.experts * plan.countTiles());
  kb.loopWhile(
      getBlockIndex(kb), [&](const Vals &number) { return number[0] < all; },
      [&](const Vals &number) {
        visit(plan.locate(number[0], parts,
                          [&](Val place) { return findGroupAt(place); }));
        kb.when(claims, [&] { filled.fill(claim); });
        Val stage = taken.take();
        Val next = taken.getBuffer(stage).as(word).load();
        Warp(kb).synchronize(); // The leader releases what all have read.
        taken.release(stage);
        return Vals{next};
      });
}
