// Sorts routes by expert, with no help from the host.

#include "Instructions.h"
#include "Stages.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

namespace {
/// Block e places the routes of expert e, and one more block the empty ones.
/// Each warp has a run of the routes. It counts those of earlier experts and of
/// this one, learns from the other warps where its own go, and places them.
class RouteKernel {
public:
  RouteKernel(Host &host, DeviceModule &device, RouteOp op)
      : kernel(host, device, op, "", warps * warpSize), kb(kernel.kb), op(op),
        warp(kb), ids(kernel.getTensor(op.getIds())), k(ids.shape[1]),
        experts(op.getExperts()), expert(getBlockIndex(kb)),
        warpNumber(getThreadIndex(kb) / warpSize),
        tokens(kb.i32(kernel.getRows(op.getIds()))),
        routes(kernel.getRows(op.getSources())) {}

  Launch generate() {
    Vals seen = forEachRoute({0, 0}, [&](const Route &route, Vals &counts) {
      counts[0] = counts[0] + kb.i32(route.key < expert);
      counts[1] = counts[1] + kb.i32(equal(route.key, expert));
    });
    Val first = shareCounts(warp.sum(seen[0]), warp.sum(seen[1]));
    forEachRoute({first}, [&](const Route &route, Vals &next) {
      Val isOurs = equal(route.key, expert), ours = warp.ballot(isOurs);
      Val before = ours & ((kb.i32(1) << warp.thread) - 1);
      kb.when(isOurs, [&] { place(route, next[0] + countBits(before)); });
      next[0] = next[0] + countBits(ours);
    });
    return kernel.finish(experts + 1);
  }

private:
  static constexpr int warps = 16;
  /// Ids that a thread loads together, to hide their latency.
  static constexpr int batch = 4;

  struct Route {
    Val token, choice;
    Val key; ///< The id; `experts` if empty; more if past the last route.
  };

  Val countBits(Val bits) { return kb.make<math::CtPopOp>(Value(bits)); }

  Route load(Val position) {
    Val number = kb.i32(min(position, routes - 1));
    Route route = op.getByChoice() ? Route{number % tokens, number / tokens}
                                   : Route{number / k, number % k};
    Val id = ids.load({route.token, route.choice});
    route.key =
        select(position < routes,
               select((id >= 0) & (id < experts), id, experts), experts + 1);
    return route;
  }

  /// Visits this warp's routes in order, a warp's width at a time.
  Vals forEachRoute(const Vals &initial,
                    function_ref<void(const Route &, Vals &)> visit) {
    Val run = roundUp(ceilDiv(routes, warps), batch * warpSize);
    Val begin = run * warpNumber;
    return kb.loop({begin, min(begin + run, routes), batch * warpSize}, initial,
                   [&](Val first, Vals values) {
                     SmallVector<Route> loaded;
                     for (int i = 0; i < batch; ++i)
                       loaded.push_back(
                           load(first + i * warpSize + warp.thread));
                     for (const Route &route : loaded)
                       visit(route, values);
                     return values;
                   });
  }

  /// Writes the expert's count, and gives the row of this warp's first route.
  Val shareCounts(Val earlier, Val own) {
    Ptr table =
        kernel.getSharedMemory(2 * warps * sizeof(int32_t)).as(kb.getI32Type());
    kb.when(equal(warp.thread, 0), [&] {
      (table + warpNumber).store(earlier);
      (table + warps + warpNumber).store(own);
    });
    synchronizeBlock(kb);
    auto sumFirst = [&](Ptr values, Val count) {
      return warp.sum(select(warp.thread < count,
                             (values + warp.thread % warps).load(), 0));
    };
    Val total = sumFirst(table + warps, warps);
    kb.when(equal(getThreadIndex(kb), 0) & (expert < experts),
            [&] { kernel.getTensor(op.getCounts()).store(expert, total); });
    Val start = sumFirst(table, warps);
    return start + sumFirst(table + warps, warpNumber);
  }

  void place(const Route &route, Val row) {
    Val isLive = expert < experts;
    kernel.getTensor(op.getSlots())
        .store({route.token, route.choice}, select(isLive, row, -1));
    kernel.getTensor(op.getSources())
        .store(row, select(isLive, route.token * k + route.choice, -1));
  }

  DeviceKernel kernel;
  KernelBuilder &kb;
  RouteOp op;
  Warp warp;
  TensorRef ids;
  int64_t k, experts;
  Val expert, warpNumber, tokens, routes;
};
} // namespace

Launch nvidia::generateRoute(Host &host, DeviceModule &device, RouteOp op) {
  return RouteKernel(host, device, op).generate();
}
