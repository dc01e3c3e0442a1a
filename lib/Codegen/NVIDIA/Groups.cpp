// Prefix sums over the counts, by one warp.

#include "Groups.h"
#include "../StageRows.h"
#include "Instructions.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

PartTable::PartTable(Kernel &kernel)
    : entries(
          kernel.pass(kernel.host.getScratch().as(kernel.kb.getI32Type()))) {}

std::optional<PartTable> PartTable::find(Kernel &kernel) {
  return kernel.host.part ? std::optional(PartTable(kernel)) : std::nullopt;
}

RowTile PartTable::load(Val expert) const {
  KernelBuilder &kb = entries.address.getBuilder();
  Val entry = entries.plusBytes(expert * entryBytes).load(2, entryBytes);
  return {expert, kb.lane(entry, 0), kb.lane(entry, 1)};
}

void PartTable::store(const RowTile &rows) const {
  KernelBuilder &kb = entries.address.getBuilder();
  entries.plusBytes(rows.expert * entryBytes)
      .store(kb.fromLanes({rows.firstRow, rows.rows}), entryBytes);
}

RouteOp nvidia::getOwnRoute(Groups groups) {
  auto route = groups.counts ? groups.counts.getDefiningOp<RouteOp>() : nullptr;
  return route && route.getCounts() == groups.counts &&
                 haveSameRows(groups.rows, route.getSources())
             ? route
             : nullptr;
}

/// Takes the groups from `part`, or else from their counts.
static Vals scanGroups(Kernel &kernel, Groups groups,
                       const std::optional<PartTable> &part, int height,
                       ArrayRef<Val> initial, GroupVisitor visit) {
  KernelBuilder &kb = kernel.kb;
  Warp warp(kb);
  int64_t experts = groups.size();
  // A caller's counts may be wrong, so their sums are i64.
  bool isTrusted = part || getOwnRoute(groups);
  Type type = kb.getIntegerType(isTrusted ? 32 : 64);
  auto loadCount = [&](Val expert) {
    return part
               ? part->load(expert).rows
               : kb.convert(kernel.getTensor(groups.counts).load(expert), type);
  };

  int64_t run = llvm::divideCeilSigned(experts, int64_t(warpSize));
  Val first = min(warp.thread * run, experts), end = min(first + run, experts);
  Val zero = kb.constant(type, 0);
  // A constant trip count lets the loads be in flight together.
  Vals own = kb.loop(run, {zero, zero}, [&](Val i, const Vals &sums) {
    Val count = loadCount(min(first + i, experts - 1));
    Val rows = select(first + i < end, max(count, 0), 0);
    return Vals{sums[0] + rows, sums[1] + ceilDiv(rows, height)};
  });
  Vals carried{warp.sumBefore(own[0]), warp.sumBefore(own[1])};
  llvm::append_range(carried, initial);

  // A group that passes the last row is empty, which moves the later ones. So
  // if there is one, the first thread goes through all the groups alone.
  Val allRows = kernel.getRows(groups.rows);
  if (!isTrusted)
    end = select(warp.sum(own[0]) <= allRows, end,
                 select(equal(warp.thread, 0), experts, 0));
  carried = kb.loop({first, end}, carried, [&](Val expert, const Vals &v) {
    Val rows = loadCount(expert);
    if (!isTrusted)
      rows = kernel.checkCount(rows, allRows - v[0]);
    Vals next{v[0] + rows, v[1] + ceilDiv(rows, height)};
    Val firstRow = part ? part->load(expert).firstRow : kb.i32(v[0]);
    next.append(visit({expert, firstRow, kb.i32(rows)}, kb.i32(v[1]),
                      Vals(ArrayRef(v).drop_front(2))));
    return next;
  });
  return Vals(ArrayRef(carried).drop_front(2));
}

Vals nvidia::forEachGroup(Kernel &kernel, Groups groups, int height,
                          ArrayRef<Val> initial, GroupVisitor visit) {
  return scanGroups(kernel, groups, PartTable::find(kernel), height, initial,
                    visit);
}

RowTile nvidia::findRowTile(Kernel &kernel, Groups groups, int height,
                            Val number) {
  KernelBuilder &kb = kernel.kb;
  if (!groups.counts) {
    Val first = number * height;
    return {0, first, min(kb.i32(kernel.getRows(groups.rows)) - first, height)};
  }
  Vals found = forEachGroup(
      kernel, groups, height, {0, 0, 0},
      [&](const RowTile &group, Val firstTile, const Vals &fields) {
        Val tile = number - firstTile, offset = tile * height;
        Val isHere = (tile >= 0) & (tile < ceilDiv(group.rows, height));
        return Vals{
            select(isHere, group.expert, fields[0]),
            select(isHere, group.firstRow + offset, fields[1]),
            select(isHere, min(group.rows - offset, height), fields[2])};
      });
  // At most one thread found the tile; the others hold zeros.
  Warp warp(kb);
  return {warp.sum(found[0]), warp.sum(found[1]), warp.sum(found[2])};
}

RowTile nvidia::findGroup(Kernel &kernel, Groups groups, Val expert) {
  KernelBuilder &kb = kernel.kb;
  if (!groups.counts)
    return {0, kb.i32(0), kb.i32(kernel.getRows(groups.rows))};
  Vals found =
      scanGroups(kernel, groups, /*part=*/std::nullopt, /*height=*/1, {0, 0},
                 [&](const RowTile &group, Val, const Vals &fields) {
                   Val isHere = equal(group.expert, expert);
                   return Vals{select(isHere, group.firstRow, fields[0]),
                               select(isHere, group.rows, fields[1])};
                 });
  Warp warp(kb);
  return {expert, warp.sum(found[0]), warp.sum(found[1])};
}

namespace {
/// What the host knows of one run of a stage.
struct Bounds {
  Bounds(Host &host, MatmulStageOp op)
      : rows(host.getRows(op.getResult(0))), experts(Groups(op).size()) {
    if (!host.part)
      return;
    experts = host.part->endExpert - host.part->firstExpert;
    Val routes = countRoutesOfPart(host, op);
    rows = select(experts > 0, routes, 0);
  }

  Val countMostTiles(int height) const {
    Val used = min(rows, experts);
    return used + (rows - used) / height;
  }

  Val rows, experts;
};
} // namespace

Val nvidia::getMostRowTiles(Host &host, MatmulStageOp op, int height) {
  return Bounds(host, op).countMostTiles(height);
}

Val nvidia::getLikelyRowTiles(Host &host, MatmulStageOp op, int height) {
  Bounds bounds(host, op);
  bounds.rows =
      ceilDiv(expectLiveRows(bounds.rows, op.getCounts()) * bounds.experts,
              Groups(op).size());
  return bounds.countMostTiles(height);
}
