// Gives each warp of a block its role. All roles walk the same tiles, and meet
// only at the ring.
//
//   warps 0 and 1   load rows
//   warp 2          loads weights
//   warpgroups 1, 2 multiply and finish tiles
//   warpgroup 3     does the combine, if the plan is summed

#include "Matmul.h"
#include "Epilogue.h"
#include "Summation.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

static constexpr int weightsWarp = copyingWarps;

static int countWarpgroups(const Plan &plan) {
  return 1 + plan.getConsumers() + (plan.waveRows ? 1 : 0);
}

namespace {
/// For each thread: at the kernel's start, and then in each role.
struct Registers {
  int start, producer, consumer, summation;
};
} // namespace

/// The roles' shares add up to no more than the block starts with.
static Registers shareRegisters(const Stage &stage, const Plan &plan) {
  if (plan.style == Plan::Decode)
    return {128, 128, 128};
  if (plan.waveRows)
    return {128, 40, 192, 88};
  return stage.copiesRows ? Registers{168, 56, 224} : Registers{168, 40, 232};
}

static std::string nameRole(const Plan &plan) {
  std::string name = plan.getName();
  std::ranges::replace_if(name, std::not_fn(llvm::isAlnum), '_');
  return name;
}

namespace {
class MatmulKernel {
public:
  MatmulKernel(Host &host, DeviceModule &device, const Stage &stage,
               const Plan &plan)
      : kernel(host, device, stage.op, nameRole(plan),
               countWarpgroups(plan) * 4 * warpSize),
        kb(kernel.kb), stage(stage), plan(plan), layout(stage, plan),
        shared(kernel.getSharedMemory(layout.end)), warp(getWarpIndex(kb)),
        ring(kb, shared, int64_t(plan.getSlabs()) * plan.getSlabBytes(),
             layout.stages, Barrier{shared + layout.barriers} + 2),
        turns(kb, Barrier{shared + layout.barriers}),
        walk(kernel, stage, plan, shared + layout.table),
        product(kernel, stage, plan, ring) {
    WarpMemory memory = getWarpMemory();
    std::optional<KeptRows> kept;
    if (plan.chained) {
      kept = {(shared + layout.kept).as(stage.getChainable()->lhs), plan.rows};
      second.emplace(kernel, *stage.getChainable(), plan, ring, kept);
      secondEpilogue.emplace(kernel, second->stage, plan, layout, memory);
    }
    epilogue.emplace(kernel, stage, plan, layout, memory, kept);
    if (plan.waveRows)
      summation.emplace(kernel, stage, plan, walk);
  }

  Launch generate() {
    start();
    Registers registers = shareRegisters(stage, plan);
    auto asProducer = [&] {
      setRegisters(kb, registers.start, registers.producer);
      kb.when(equal(warp, weightsWarp), [&] { loadWeights(); });
      kb.when(warp < (stage.copiesRows ? copyingWarps : 1),
              [&] { loadRows(); });
    };
    auto asConsumer = [&] {
      setRegisters(kb, registers.start, registers.consumer);
      consume();
    };
    auto asSummation = [&] {
      setRegisters(kb, registers.start, registers.summation);
      summation->run(1 + plan.getConsumers());
    };
    kb.when(warp < 4, asProducer, [&] {
      kb.when(summation ? warp >= 4 * (1 + plan.getConsumers()) : 0,
              asSummation, asConsumer);
    });

    Host &host = kernel.host;
    Val tiles =
        getMostRowTiles(host, stage.op, plan.rows) * walk.getColumnTiles();
    return kernel.finish(
        min(tiles, host.getInteger(offsetof(MoeAbiCall, multiprocessors))),
        /*residentBlocks=*/plan.style == Plan::Decode ? 2 : 1);
  }

private:
  Barrier getInputsBarrier(Val consumerWarp) const {
    return Barrier{shared + layout.inputBarriers} + consumerWarp;
  }

  WarpMemory getWarpMemory() const {
    Val own = plan.style == Plan::Decode ? 0 : warp - 4;
    return {{shared + layout.staging + own * layout.stagingBytes,
             layout.stagingBytes / SharedLayout::boxBytes, layout.batch,
             kb.variable(kb.i32(0))},
            shared + layout.inputs + own * layout.inputBytes,
            getInputsBarrier(own)};
  }

  void start() {
    kb.when(equal(warp, weightsWarp), [&] {
      onLeader(kb, [&] {
        product.prefetchMaps();
        ring.initialize(product.getArrivals(),
                        plan.style == Plan::Cooperative ? 8 : 4);
        if (plan.style == Plan::PingPong)
          turns.initialize();
        for (int i = 0; layout.inputBytes && i < 4 * plan.getConsumers(); ++i)
          getInputsBarrier(i).initialize(/*arrivals=*/1);
        fenceSharedProxy(kb); // Copies of boxes will count on the barriers.
      });
    });
    bool isEarly =
        !plan.chained && !plan.waveRows && canReadWeightsEarly(stage.op);
    if (!isEarly)
      kernel.awaitEarlierKernels(getHandover(stage.op));
    kb.when(equal(warp, 0), [&] {
      if (isEarly)
        fenceGpu(kb);
      walk.fillTable();
    });
    synchronizeBlock(kb);
    if (isEarly)
      kb.when(differ(warp, weightsWarp),
              [&] { kernel.awaitEarlierKernels(getHandover(stage.op)); });
  }

  /// A chained tile takes all the columns of one stage and then of the next.
  void forEachColumnTile(const Product &of, Val own,
                         function_ref<void(Val)> visit) {
    if (plan.chained)
      kb.forEach(plan.getColumnTiles(of.stage), visit);
    else
      visit(own);
  }

  void loadWeights() {
    walk.forEach([&](const RowTile &tile, Val own) {
      auto loadAll = [&](const Product &of) {
        forEachColumnTile(
            of, own, [&](Val column) { of.loadWeights(tile.expert, column); });
      };
      loadAll(product);
      if (second)
        loadAll(*second);
    });
  }

  void loadRows() {
    walk.forEach([&](const RowTile &tile, Val own) {
      forEachColumnTile(product, own, [&](Val) { product.loadRows(tile); });
      if (second)
        product.loadNoRows(plan.getColumnTiles(second->stage) * second->steps);
    });
    if (stage.copiesRows) { // A thread may not leave its copies behind.
      commitCopies(kb);
      awaitCopies(kb, 0);
    }
  }

  void consume() {
    Ptr owner = kb.variable(kb.i32(0));
    auto visit = [&](const RowTile &tile, Val column) {
      if (plan.style == Plan::Decode)
        return decode(tile, column);
      if (plan.style == Plan::Cooperative)
        return takeHalf(tile, column);
      Val group = owner.load();
      owner.store(group ^ 1);
      kb.when(
          equal(group, getConsumer()), [&] { takeWhole(tile, column); },
          [&] { ring.skip(product.steps); });
    };
    walk.forEach(visit, [&](Val band) { summation->leaveBand(band); });
    if (summation)
      summation->announce();
    if (plan.style != Plan::Decode)
      awaitStores(kb);
  }

  Val getConsumer() const { return warp / 4 - 1; }
  Val getFirstColumn(const Product &of, Val columnTile) const {
    return columnTile * plan.getResultColumns(of.stage);
  }

  /// This warp's share, if its warpgroup has the rows from `firstRow` on.
  WarpTile getShare(const Product &of, const RowTile &tile, Val firstRow,
                    Val columnTile) const {
    return {tile, firstRow + warp % 4 * warpRows,
            getFirstColumn(of, columnTile)};
  }

  void decode(const RowTile &tile, Val column) {
    epilogue->finishTransposed(product.multiply(0, plan.columns / side), tile,
                               getFirstColumn(product, column), /*group=*/1);
  }

  void takeWhole(const RowTile &tile, Val column) {
    auto multiply = [&](int blocks) {
      Vals sums = product.multiply(0, blocks, [&] {
        turns.pass(getConsumer());
        // By now the last tile's stores have landed, so this is quick.
        if (summation)
          summation->announce();
      });
      sums.resize(plan.countSums(), kb.make<LLVM::UndefOp>(kb.getF32Type()));
      return sums;
    };
    epilogue->finishRows(getShare(product, tile, 0, column), [&] {
      turns.await(getConsumer());
      return kb.choose(
          plan.getBlocks() == 1 ? 1 : tile.rows <= side,
          [&] { return multiply(1); }, [&] { return multiply(2); });
    });
  }

  void takeHalf(const RowTile &tile, Val own) {
    Val firstRow = getConsumer() * side;
    auto takeAll = [&](const Product &of, const Epilogue &itsEpilogue) {
      forEachColumnTile(of, own, [&](Val column) {
        kb.when(
            firstRow < tile.rows,
            [&] {
              itsEpilogue.finishRows(getShare(of, tile, firstRow, column),
                                     [&] { return of.multiply(firstRow, 1); });
            },
            [&] { of.ignore(); });
      });
    };
    if (second)
      synchronizeWarpgroup(kb, warp / 4); // The last kept rows have been read.
    takeAll(product, *epilogue);
    if (!second)
      return;
    fenceSharedProxy(kb);
    synchronizeWarpgroup(kb, warp / 4);
    takeAll(*second, *secondEpilogue);
  }

  DeviceKernel kernel;
  KernelBuilder &kb;
  const Stage &stage;
  const Plan &plan;
  SharedLayout layout;
  Ptr shared;
  Val warp;
  Ring ring;
  Turns turns;
  TileWalk walk;
  Product product;
  std::optional<Product> second;
  std::optional<Epilogue> epilogue, secondEpilogue;
  std::optional<Summation> summation;
};
} // namespace

Launch hopper::generateMatmul(Host &host, DeviceModule &device,
                              const Stage &stage, const Plan &plan) {
  return MatmulKernel(host, device, stage, plan).generate();
}

int64_t hopper::countZeroedWords(const Stage &stage, const Plan &plan) {
  return plan.waveRows ? Summation::countCounters(stage, plan) : 0;
}
