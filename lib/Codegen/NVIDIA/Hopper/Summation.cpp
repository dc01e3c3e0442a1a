// Hands bands from the warps that store them to those that sum them.

#include "Summation.h"
#include "../OverlapLoads.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

static constexpr int threads = 4 * warpSize;
/// The columns that a thread sums at once.
static constexpr int lanes = 8;

Summation::Summation(DeviceKernel &kernel, const Stage &stage, const Plan &plan,
                     const TileWalk &walk)
    : kernel(kernel), kb(kernel.kb), stage(stage), plan(plan), walk(walk),
      combine(stage.getSummable()), route(getOwnRoute(stage.op)), warp(kb),
      counters(kernel.pass(kernel.host.getScratch().as(kb.getI32Type()))),
      bandsLeft(kb.variable(kb.i32(0))),
      bandsAnnounced(kb.variable(kb.i32(0))) {
  kernel.startTogether();
}

void Summation::leaveBand(Val band) const { bandsLeft.store(band + 1); }

void Summation::announce() const {
  Val first = bandsAnnounced.load(), end = bandsLeft.load();
  bandsAnnounced.store(end);
  kb.when(first < end, [&] {
    awaitStores(kb);
    fenceGlobalProxy(kb);
    warp.synchronize(); // The last rows of a group were stored by all threads.
    onLeader(kb, [&] {
      kb.forEach({first, end},
                 [&](Val band) { releaseIncrement(counters + band); });
    });
  });
}

void Summation::run(Val group) const {
  Val announcements = getBlockCount(kb) * (4 * plan.getConsumers());
  int64_t bands = walk.getColumnTiles();
  kb.loop(walk.getWaves(), {0}, [&](Val wave, const Vals &first) {
    Val end = walk.countCompleteTokens(wave, route);
    kb.forEach(bands, [&](Val band) {
      // A warp announces bands in order, so the earlier waves are stored too.
      kb.when(getThreadIndex(kb) % threads < warpSize, [&] {
        acquireWhenEqual(counters + (wave * bands + band), announcements);
      });
      synchronizeWarpgroup(kb, group);
      sumBand(first[0], end - first[0], band * plan.getResultColumns(stage));
    });
    return Vals{end};
  });
}

void Summation::sumBand(Val firstToken, Val tokens, Val firstColumn) const {
  int runs = plan.getResultColumns(stage) / lanes, together = threads / runs;
  Val thread = getThreadIndex(kb) % threads;
  Val column = firstColumn + thread % runs * lanes;
  Val start = kb.i64(getBlockIndex(kb)) * together;
  kb.forEach({start, tokens, getBlockCount(kb) * together}, [&](Val first) {
    Val offset = first + thread / runs, token = firstToken + offset;
    Val isLive = (offset < tokens) & (column < stage.width);
    kb.when(isLive, [&] {
      overlapLoads(kb,
                   [&] { emitColumns(kernel, combine, token, column, lanes); });
    });
    warp.synchronize(); // Several threads read each line.
    kb.when(isLive, [&] { discardRows(token, column); });
  });
}

/// The threads that read a line share out the token's routes.
void Summation::discardRows(Val token, Val column) const {
  constexpr int lineBytes = 128;
  int lineColumns =
      lineBytes / int(sizeOf(stage.boxedResults[0].getElementType()));
  if (stage.width % lineColumns != 0)
    return;
  TensorRef rows = kernel.getTensor(stage.op.getResult(0));
  TensorRef slots = kernel.getTensor(route.getSlots());
  Val inLine = column % lineColumns;
  kb.when(equal(kb.toInteger(rows.data) % lineBytes, 0), [&] {
    kb.forEach(
        {inLine / lanes, slots.shape[1], lineColumns / lanes}, [&](Val choice) {
          Val slot = slots.load({token, choice});
          kb.when(slot >= 0,
                  [&] { discardLine(rows.at({slot, column - inLine})); });
        });
  });
}
