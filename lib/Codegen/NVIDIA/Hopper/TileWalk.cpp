// Numbers the tiles from the counts, and finds each in a table in shared
// memory.

#include "TileWalk.h"
#include "../../StageRows.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

Val TileWalk::countWaves(Host &host, const Stage &stage, const Plan &plan) {
  if (!plan.waveRows)
    return 1;
  Val rows =
      expectLiveRows(host.getRows(stage.op.getResult(0)), stage.op.getCounts());
  return min(ceilDiv(rows, plan.waveRows), plan.getMostWaves(stage));
}

TileWalk::TileWalk(Kernel &kernel, const Stage &stage, const Plan &plan,
                   Ptr table)
    : kernel(kernel), kb(kernel.kb), op(stage.op), warp(kb), height(plan.rows),
      experts(stage.experts), mostParts(experts * plan.getMostWaves(stage)),
      columnTiles(plan.chained ? 1 : plan.getColumnTiles(stage)),
      hasWaves(plan.waveRows != 0),
      waves(kb.i32(kernel.pass(countWaves(kernel.host, stage, plan)))),
      firstRowOfGroup(table.as(kb.getI32Type())),
      firstTileOfPart(firstRowOfGroup + (experts + 1)),
      deferredGroups(PartTable::find(kernel)) {}

void TileWalk::fillTable() const {
  if (!op.getCounts())
    return;
  kb.when(equal(warp.thread, 0), [&] {
    firstRowOfGroup.store(0);
    firstTileOfPart.store(0);
  });
  forEachGroup(kernel, op, height, {},
               [&](const RowTile &group, Val firstTile, const Vals &) {
                 Val next = group.expert + 1;
                 (firstRowOfGroup + next).store(group.firstRow + group.rows);
                 if (!hasWaves)
                   (firstTileOfPart + next)
                       .store(firstTile + countTilesBefore(group, 1));
                 return Vals();
               });
  if (hasWaves)
    numberWaves();
}

RowTile TileWalk::getGroup(Val expert) const {
  if (deferredGroups)
    return deferredGroups->load(expert);
  Val first = (firstRowOfGroup + expert).load();
  return {expert, first, (firstRowOfGroup + (expert + 1)).load() - first};
}

Val TileWalk::countTilesBefore(const RowTile &group, Val wave) const {
  // Rounding up puts short groups early, where they hold no token back.
  Val tiles = ceilDiv(group.rows, height);
  return tiles / waves * wave + ceilDiv(tiles % waves * wave, waves);
}

void TileWalk::numberWaves() const {
  warp.synchronize();
  Val parts = waves * experts, run = ceilDiv(parts, warpSize);
  Val first = min(warp.thread * run, parts), end = min(first + run, parts);
  auto addPart = [&](Val part, const Vals &total) {
    RowTile group = getGroup(part % experts);
    Val wave = part / experts, before = countTilesBefore(group, wave);
    return Vals{total[0] + countTilesBefore(group, wave + 1) - before};
  };
  Val start = warp.sumBefore(kb.loop({first, end}, {0}, addPart)[0]);
  kb.loop({first, end}, start, [&](Val part, const Vals &total) {
    Vals next = addPart(part, total);
    (firstTileOfPart + (part + 1)).store(next[0]);
    return next;
  });
}

RowTile TileWalk::find(Val number) const {
  if (!op.getCounts())
    return findRowTile(kernel, op, height, number);

  // Counts the parts that end at or before the tile, first in long strides.
  Val part = 0;
  for (int64_t stride = llvm::divideCeilSigned(mostParts, int64_t(warpSize));;
       stride = 1) {
    Val entry = min(part + (warp.thread + 1) * stride, waves * experts);
    Val passed = warp.ballot((firstTileOfPart + entry).load() <= number);
    part = part + kb.make<math::CtPopOp>(Value(passed)) * stride;
    if (stride == 1)
      break;
  }
  RowTile group = getGroup(hasWaves ? part % experts : part);
  Val tile = number - (firstTileOfPart + part).load();
  if (hasWaves)
    tile = tile + countTilesBefore(group, part / experts);
  Val offset = tile * height;
  return {group.expert, group.firstRow + offset,
          min(group.rows - offset, height)};
}

void TileWalk::forEach(function_ref<void(const RowTile &, Val)> visit,
                       function_ref<void(Val)> afterBand) const {
  Val blocks = getBlockCount(kb);
  // Takes this block's share of a rectangle. `next` counts from its corner, and
  // the result from the corner of the one after it.
  auto visitRectangle = [&](Val next, Val firstTile, Val tiles, Val firstColumn,
                            int64_t columns) {
    Val size = tiles * columns;
    Vals after = kb.loopWhile(
        next, [&](const Vals &at) { return at[0] < size; },
        [&](const Vals &at) {
          visit(find(firstTile + at[0] % tiles), firstColumn + at[0] / tiles);
          return Vals{at[0] + blocks};
        });
    return Vals{after[0] - size};
  };

  if (!hasWaves) {
    constexpr int panelTiles = 16;
    Val tiles = op.getCounts()
                    ? (firstTileOfPart + experts).load()
                    : kb.i32(ceilDiv(kernel.getRows(op.getResult(0)), height));
    kb.loop({0, tiles, panelTiles}, getBlockIndex(kb),
            [&](Val first, const Vals &next) {
              return visitRectangle(next[0], first,
                                    min(tiles - first, panelTiles), 0,
                                    columnTiles);
            });
    return;
  }
  kb.loop(waves * columnTiles, getBlockIndex(kb), [&](Val band, Vals next) {
    Ptr wave = firstTileOfPart + band / columnTiles * experts;
    Val first = wave.load(), end = (wave + experts).load();
    next = visitRectangle(next[0], first, end - first, band % columnTiles, 1);
    if (afterBand)
      afterBand(band);
    return next;
  });
}

Val TileWalk::countCompleteTokens(Val wave, RouteOp route) const {
  TensorRef sources = kernel.getTensor(route.getSources());
  int64_t k = route.getIds().getType().getDimSize(1);
  Val all = kb.i32(kernel.getRows(route.getIds()));
  Vals least =
      kb.loop({warp.thread, experts, warpSize}, all,
              [&](Val expert, const Vals &soFar) {
                RowTile group = getGroup(expert);
                Val done = countTilesBefore(group, wave + 1);
                return kb.choose(
                    done < ceilDiv(group.rows, height),
                    [&] {
                      Val token =
                          sources.load(group.firstRow + done * height) / k;
                      return Vals{min(soFar[0], token)};
                    },
                    [&] { return soFar; });
              });
  return warp.reduce(least[0], [](Val a, Val b) { return min(a, b); });
}
