// An expert's rows are in the order of tokens, so a part has one run of them.

#include "StageRows.h"

using namespace mlir;
using namespace moe;

RowRange moe::getRowsToRun(Host &host, RowStageOp op) {
  if (host.part)
    return {host.part->firstToken, host.part->endToken};
  return {0, host.getRows(op.getResult(0))};
}

static RouteOp getRoute(MatmulStageOp op) {
  return op.getCounts().getDefiningOp<RouteOp>();
}

static int64_t countChoices(MatmulStageOp op) {
  return getRoute(op).getIds().getType().getDimSize(1);
}

/// The first of `rows` whose source is at least `bound`, or their end. Each
/// thread probes one row at a step, so a lone thread makes a binary search.
static Val findSource(KernelBuilder &kb, const Team &team,
                      const TensorRef &sources, RowRange rows, Val bound) {
  auto narrow = [&](const Vals &range) {
    Val first = range[0], end = range[1];
    Val step = ceilDiv(end - first, team.threads + 1);
    auto getProbe = [&](Val thread) { return first + (thread + 1) * step - 1; };
    Val probe = getProbe(team.thread);
    Val isBelow = (probe < end) & (sources.load(min(probe, end - 1)) < bound);
    Val below = team.sum(select(isBelow, kb.i32(1), 0));
    return Vals{first + below * step,
                select(below < team.threads, min(getProbe(below), end), end)};
  };
  return kb.loopWhile(
      {rows.first, rows.end},
      [](const Vals &range) { return range[0] < range[1]; }, narrow)[0];
}

RowRange moe::narrowToPart(Kernel &kernel, const Team &team, MatmulStageOp op,
                           Val expert, RowRange group) {
  KernelBuilder &kb = kernel.kb;
  const Part &part = *kernel.host.part;
  TensorRef sources = kernel.getTensor(getRoute(op).getSources());
  Val isInPart = expert >= kernel.pass(part.firstExpert);
  isInPart = isInPart & (expert < kernel.pass(part.endExpert));
  RowRange rows{kb.i64(group.first),
                kb.i64(select(isInPart, group.end, group.first))};
  auto findToken = [&](Val token) {
    return findSource(kb, team, sources, rows,
                      kernel.pass(token * countChoices(op)));
  };
  return {findToken(part.firstToken), findToken(part.endToken)};
}

Val moe::countRoutesOfPart(Host &host, MatmulStageOp op) {
  return (host.part->endToken - host.part->firstToken) * countChoices(op);
}

Val moe::zeroesDeadRows(Host &host) {
  return host.part ? equal(host.part->firstToken | host.part->firstExpert, 0)
                   : 1;
}

int64_t moe::getSparsity(Value counts) {
  auto route = counts ? counts.getDefiningOp<RouteOp>() : nullptr;
  // No stage has more rows than this, and so sums with it cannot overflow.
  constexpr uint64_t most = INT32_MAX;
  return route ? int64_t(std::min(route.getSparsity(), most)) : 1;
}
