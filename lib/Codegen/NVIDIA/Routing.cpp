// Sorts routes by expert on a GPU, with a counting sort.
//
// Each warp has a *run* of the routes, and a block has neighbouring runs. A
// first kernel writes each block's count for each expert into a table. In a
// second, each block sums that table to learn where its routes go, and places
// them. A lone block needs no table, and does it all in the first kernel. That
// kernel also runs the row stage that makes the ids, if it comes just before.

#include "Instructions.h"
#include "Stages.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

/// The stage just before `op`, if a warp can make its own run's ids with it.
static RowStageOp findJoinedRows(RouteOp op) {
  StridedView ids = *resolveView(op.getIds());
  auto rows = ids.root.getDefiningOp<RowStageOp>();
  bool joins =
      rows && getNextStage(rows) == op && ids.keepsRows && !op.getByChoice();
  return joins ? rows : nullptr;
}

namespace {
struct RoutePlan {
  explicit RoutePlan(RouteOp op)
      : rows(findJoinedRows(op)), experts(int64_t(op.getExperts())),
        temporaryBytes(rows ? getTemporaryBytes(rows) : 0) {
    constexpr int64_t mostSharedBytes = 96 << 10, mostTableEntries = 1 << 20;
    while (warps * temporaryBytes > mostSharedBytes)
      warps /= 2;
    window = int(std::min<int64_t>(experts, getThreads()));
    mostBlocks = std::min<int64_t>(mostTableEntries / experts, 256);
  }
  int getThreads() const { return warps * warpSize; }

  RowStageOp rows;
  int64_t experts, temporaryBytes;
  int warps = 16;
  /// The experts that a block sorts at once, with a thread for each.
  int window;
  int64_t mostBlocks;
};

/// The host's division of the tokens.
struct RouteGrid {
  RouteGrid(Host &host, RouteOp op, const RoutePlan &plan) {
    // Up to here, taking turns in one block is faster than a second launch.
    constexpr int mostTurns = 4;
    Val tokens = max(host.getRows(op.getIds()), 1);
    Val multiprocessors =
        host.getInteger(offsetof(MoeAbiCall, multiprocessors));
    Val mostBlocks = select(tokens <= plan.warps * mostTurns, 1,
                            min(multiprocessors, plan.mostBlocks));
    tokensInRun = ceilDiv(tokens, mostBlocks * plan.warps);
    blocks = ceilDiv(tokens, tokensInRun * plan.warps);
  }

  Val tokensInRun, blocks;
};

class RouteKernel {
public:
  RouteKernel(Host &host, DeviceModule &device, RouteOp op,
              const RoutePlan &plan, const RouteGrid &grid, StringRef role)
      : kernel(host, device, op, role, plan.getThreads()), kb(kernel.kb),
        op(op), plan(plan), grid(grid), warp(kb),
        ids(kernel.getTensor(op.getIds())), k(ids.shape[1]),
        thread(getThreadIndex(kb)), warpNumber(getWarpIndex(kb)),
        block(getBlockIndex(kb)), blocks(kb.i32(kernel.pass(grid.blocks))),
        tokens(kernel.getRows(op.getIds())),
        table(kernel.pass(host.getScratch().as(kb.getI32Type()))),
        warpBytes(std::max<int64_t>(
            plan.temporaryBytes,
            llvm::alignTo(plan.window * wordBytes, MOE_ABI_DEVICE_ALIGNMENT))),
        shared(kernel.getSharedMemory((warpBytes + wordBytes) * plan.warps)) {
    Val length = kernel.pass(grid.tokensInRun);
    Val first = length * (block * plan.warps + warpNumber);
    firstToken = kb.i32(min(first, tokens));
    endToken = kb.i32(min(first + length, tokens));
    kernel.awaitEarlierKernels();
  }

  Launch generateCounting() {
    if (plan.rows)
      kb.forEach({firstToken, endToken}, [&](Val token) {
        emitRow(kernel, plan.rows, warp, token, getMemory(warpNumber));
        warp.synchronize();
      });
    Val isAlone = equal(blocks, 1);
    Val liveRows = forEachWindow([&](const Window &window) {
      return kb.choose(
          isAlone, [&] { return Vals{place(window, 0, window.inBlock)}; },
          [&] { return Vals{publish(window)}; })[0];
    });
    kb.when(isAlone, [&] { markDeadRows(liveRows); });
    return kernel.finish(grid.blocks);
  }

  Launch generatePlacing() {
    markDeadRows(forEachWindow([&](const Window &window) {
      auto [earlier, total] = sumTable(window);
      return place(window, earlier, total);
    }));
    return kernel.finish(grid.blocks).unless(equal(grid.blocks, 1));
  }

private:
  static constexpr int64_t wordBytes = sizeof(int32_t);

  /// Some experts, and this thread's among them.
  struct Window {
    Val firstExpert, firstRow;
    Val expert, hasExpert;
    /// Its routes in the warps before each warp, and in the block.
    Vals beforeWarp;
    Val inBlock;
  };

  struct Route {
    Val token, choice;
    Val isEmpty;
    Val key; ///< The expert's place in the window, or -1.
  };

  /// A warp's memory holds a row's temporaries, and then a word for each expert
  /// of the window: first its count, and then the row of its next route.
  Ptr getMemory(Val number) const { return shared + number * warpBytes; }
  Ptr getWords(Val number) const {
    return getMemory(number).as(kb.getI32Type());
  }

  /// Visits this warp's routes in order, a warp's width at a time.
  void forEachRoute(const Window &window,
                    function_ref<void(const Route &)> visit) {
    Val length = (endToken - firstToken) * k;
    kb.forEach({0, length, warpSize}, [&](Val offset) {
      Val isInRun = offset + warp.thread < length;
      Val number = firstToken * k + select(isInRun, offset + warp.thread, 0);
      Route route = op.getByChoice() ? Route{number % kb.i32(tokens),
                                             number / kb.i32(tokens)}
                                     : Route{number / k, number % k};
      Val id = ids.load({route.token, route.choice});
      Val isLive = (id >= 0) & (id < plan.experts);
      Val key = id - window.firstExpert;
      route.isEmpty = isInRun & (isLive ^ 1);
      route.key =
          select(isInRun & isLive & (key >= 0) & (key < plan.window), key, -1);
      visit(route);
    });
  }

  /// Counts the block's routes in each window. `visit` gives the row after the
  /// window's last, and the last of those is returned.
  Val forEachWindow(function_ref<Val(const Window &)> visit) {
    auto countAndVisit = [&](Val first, const Vals &row) {
      Window window{first, row[0], first + thread};
      window.hasExpert = window.expert < plan.experts;
      count(window);
      return Vals{visit(window)};
    };
    return kb.loop({0, plan.experts, plan.window}, {0}, countAndVisit)[0];
  }

  void count(Window &window) {
    Ptr counts = getWords(warpNumber);
    Chunks(warp, plan.window, /*vectorize=*/false)
        .forEach(kb, [&](Val key, int, const Vals &) {
          (counts + key).store(0);
          return Vals();
        });
    warp.synchronize();
    forEachRoute(window, [&](const Route &route) {
      kb.when(route.key >= 0, [&] { incrementAtomically(counts + route.key); });
    });
    synchronizeBlock(kb);

    Val sum = kb.i32(0), key = select(window.hasExpert, thread, 0);
    for (int number = 0; number < plan.warps; ++number) {
      window.beforeWarp.push_back(sum);
      sum = sum + (getWords(number) + key).load();
    }
    window.inBlock = select(window.hasExpert, sum, 0);
  }

  Ptr getTableEntry(Val ofBlock, Val expert) const {
    return table + (ofBlock * plan.experts + expert);
  }

  Val publish(const Window &window) {
    kb.when(window.hasExpert,
            [&] { getTableEntry(block, window.expert).store(window.inBlock); });
    // The next window's counts overwrite those that were just read.
    if (plan.window < plan.experts)
      synchronizeBlock(kb);
    return window.firstRow;
  }

  /// The routes of this thread's expert in earlier blocks, and in all.
  std::pair<Val, Val> sumTable(const Window &window) {
    // These many loads are in flight together.
    constexpr int batch = 16;
    Vals sums = kb.loop(
        {0, select(window.hasExpert, blocks, 0), batch}, {0, 0},
        [&](Val first, Vals running) {
          for (int i = 0; i < batch; ++i) {
            Val other = first + i;
            Val count =
                getTableEntry(min(other, blocks - 1), window.expert).load();
            running[0] = running[0] + select(other < block, count, 0);
            running[1] = running[1] + select(other < blocks, count, 0);
          }
          return running;
        });
    return {sums[0], sums[1]};
  }

  /// The sum of `value` over the block's threads before this one, and over all.
  std::pair<Val, Val> sumInBlock(Val value) {
    Ptr totals = getWords(plan.warps);
    Val total = warp.sum(value), before = warp.sumBefore(value);
    kb.when(equal(warp.thread, 0), [&] { (totals + warpNumber).store(total); });
    synchronizeBlock(kb);
    Val other = (totals + warp.thread % plan.warps).load();
    auto sumFirst = [&](Val warps) {
      return warp.sum(select(warp.thread < warps, other, 0));
    };
    before = before + sumFirst(warpNumber);
    return {before, sumFirst(plan.warps)};
  }

  /// This thread's expert has `total` routes, with `earlier` in earlier blocks.
  Val place(const Window &window, Val earlier, Val total) {
    std::pair<Val, Val> rows = sumInBlock(total);
    kb.when(window.hasExpert, [&] {
      Val first = window.firstRow + rows.first + earlier;
      for (auto [number, before] : llvm::enumerate(window.beforeWarp))
        (getWords(number) + thread).store(first + before);
      kb.when(equal(block, 0), [&] {
        kernel.getTensor(op.getCounts()).store(window.expert, total);
      });
    });
    synchronizeBlock(kb);
    forEachRoute(window, [&](const Route &route) { placeRoute(route); });
    return window.firstRow + rows.second;
  }

  /// Threads with the same expert take its next rows in their order.
  void placeRoute(const Route &route) {
    Ptr next = getWords(warpNumber) + max(route.key, 0);
    Val isHere = route.key >= 0, peers = warp.match(route.key);
    Val row = next.load() + warp.countBefore(peers);
    warp.synchronize();
    kb.when(isHere & warp.isLast(peers), [&] { next.store(row + 1); });
    warp.synchronize();
    kb.when(isHere | route.isEmpty, [&] {
      kernel.getTensor(op.getSlots())
          .store({route.token, route.choice}, select(isHere, row, -1));
    });
    kb.when(isHere, [&] {
      kernel.getTensor(op.getSources())
          .store(row, route.token * k + route.choice);
    });
  }

  /// A warp takes the rows that are numbered as its routes are.
  void markDeadRows(Val liveRows) {
    Val first = max(firstToken * k, liveRows);
    kb.forEach({warp.thread, endToken * k - first, warpSize}, [&](Val offset) {
      kernel.getTensor(op.getSources()).store(first + offset, -1);
    });
  }

  DeviceKernel kernel;
  KernelBuilder &kb;
  RouteOp op;
  const RoutePlan &plan;
  const RouteGrid &grid;
  Warp warp;
  TensorRef ids;
  int64_t k;
  Val thread, warpNumber, block, blocks, tokens, firstToken, endToken;
  Ptr table;
  int64_t warpBytes;
  Ptr shared;
};
} // namespace

bool nvidia::joinsRoute(RowStageOp op) {
  auto route = dyn_cast_or_null<RouteOp>(getNextStage(op));
  return route && findJoinedRows(route);
}

Val nvidia::getRouteScratchBytes(Host &host, RouteOp op) {
  RoutePlan plan(op);
  Val blocks = ceilDiv(host.getRows(op.getIds()), plan.warps);
  return min(blocks, plan.mostBlocks) * (plan.experts * sizeof(int32_t));
}

void nvidia::runRoute(Host &host, DeviceModule &device, RouteOp op) {
  RoutePlan plan(op);
  RouteGrid grid(host, op, plan);
  RouteKernel(host, device, op, plan, grid, "count")
      .generateCounting()
      .enqueue(host);
  RouteKernel(host, device, op, plan, grid, "place")
      .generatePlacing()
      .enqueue(host);
}
