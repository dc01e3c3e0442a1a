// Each multiprocessor has one block. Its first warpgroup fills a ring with 64
// terms at a step, and the other two each multiply half of a tile's rows. The
// operands lie in the ring as they do in memory, and wgmma transposes both.
//
// An operand arrives as boxes unless it is gathered. A box cannot stop at the
// end of a group, so a last, short step is copied by threads, which fill the
// rest with zeros.

#include "OuterProduct.h"
#include "../FactorCopy.h"
#include "../OuterSums.h"
#include "Boxes.h"
#include "OuterQueue.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

static constexpr int loadingWarps = 4, multiplyingWarps = 8;
static constexpr int loadingThreads = loadingWarps * warpSize;
static constexpr Side bothSides[] = {Side::Lhs, Side::Rhs};

namespace {
/// The offsets of the parts of a block's shared memory, after the ring.
struct OuterLayout {
  explicit OuterLayout(const OuterPlan &plan)
      : stepBytes(int64_t(plan.tile.rows + plan.tile.columns) * slabRowBytes),
        staging(stepBytes * plan.tile.stages) {
    // With a second box, a warp fills one while the other is being stored.
    constexpr int64_t blockBytes = 227 << 10;
    for (boxes = 2;; --boxes) {
      barriers =
          staging + int64_t(multiplyingWarps) * boxes * SharedLayout::boxBytes;
      queue = barriers + int64_t(2) * plan.tile.stages * Barrier::bytes;
      end = queue + OuterQueue::getBytes(plan);
      if (end <= blockBytes)
        break;
    }
  }

  int64_t stepBytes, staging, barriers, queue, end;
  int boxes; ///< For each warp that multiplies.
};

/// How an operand can arrive as boxes.
struct BoxedFactor {
  Val map;
  /// Whether its map describes it in this call.
  Val isUsable = 0;
};

class OuterKernel {
public:
  OuterKernel(Host &host, DeviceModule &device, const OuterPlan &plan)
      : kernel(host, device, plan.op, "wgmma", plan.tile.threads),
        kb(kernel.kb), plan(plan), op(plan.op), layout(plan),
        shared(kernel.getSharedMemory(layout.end)), warp(getWarpIndex(kb)),
        ring(kb, shared, layout.stepBytes, plan.tile.stages,
             Barrier{shared + layout.barriers}),
        writer(kernel, plan),
        queue(kernel, plan, writer.getParts(), shared + layout.queue),
        boxes{passBoxes(Side::Lhs), passBoxes(Side::Rhs)} {
    if (!op.getOnto() && !op.getType().getElementType().isF32())
      resultMap = kernel.passMap({.data = host.getData(op.getResult()),
                                  .columns = plan.width,
                                  .rows = plan.height,
                                  .rowStride = plan.width,
                                  .boxRows = warpRows,
                                  .matrices = plan.experts});
  }

  Launch generate() {
    kb.when(equal(getThreadIndex(kb), 0), [&] {
      ring.initialize(loadingThreads + 1, multiplyingWarps);
      fenceSharedProxy(kb); // Copies of boxes will count on the barriers.
    });
    kernel.awaitEarlierKernels();
    queue.start();

    constexpr int startRegisters = 168;
    auto asProducer = [&] {
      setRegisters(kb, startRegisters, 72);
      queue.forEach(equal(warp, 0), [&](const OuterTile &tile) {
        load(tile);
        if (op.getOnto())
          prefetchOnto(tile);
      });
      commitCopies(kb); // A thread may not leave its copies behind.
      awaitCopies(kb, 0);
    };
    auto asConsumer = [&] {
      setRegisters(kb, startRegisters, 216);
      Val own = (warp - loadingWarps) * (layout.boxes * SharedLayout::boxBytes);
      Staging staging{shared + layout.staging + own, layout.boxes, /*batch=*/1,
                      kb.variable(kb.i32(0))};
      queue.forEach(/*claims=*/0, [&](const OuterTile &tile) {
        write(multiply(tile.terms.rows), tile, staging);
      });
      awaitStores(kb);
    };
    kb.when(warp < loadingWarps, asProducer, asConsumer);

    Host &host = kernel.host;
    return kernel.finish(
        min(plan.countParts(host) * (plan.experts * plan.countTiles()),
            host.getInteger(offsetof(MoeAbiCall, multiprocessors))));
  }

private:
  BoxedFactor passBoxes(Side which) {
    Value factor = op.getFactor(which);
    StridedView view = *resolveView(factor);
    Operation *producer = view.root.getDefiningOp();
    if (op.gathers(which) || (producer && !isStage(producer)))
      return {};
    Host &host = kernel.host;
    int64_t columns = cast<ShapedType>(factor.getType()).getDimSize(1);
    Val rows = host.getRows(factor);
    // A caller's rows may overlap, or be none at no address. A map must be
    // valid even so.
    TensorMap map = mapRows(host, view, columns, max(rows, 1), side);
    Val isUsable = differ(kernel.pass(map.rowStride >= columns), 0);
    map.rowStride = max(map.rowStride, columns);
    map.data = select(rows > 0, map.data, host.getScratch());
    return {kernel.passMap(map), isUsable};
  }

  const BoxedFactor &getBoxes(Side which) const {
    return boxes[which == Side::Lhs ? 0 : 1];
  }

  Ptr getFactor(Ptr buffer, Side which) const {
    return buffer.as(plan.tensorCoreElement) +
           (which == Side::Lhs ? 0 : plan.tile.rows * side);
  }

  void load(const OuterTile &tile) {
    SmallVector<FactorCopy, 2> copies;
    for (Side which : bothSides)
      copies.emplace_back(kernel, plan, which, tile, side, loadingThreads);
    auto isBoxed = [&](Side which, Val step) {
      return (step < tile.terms.rows / side) & getBoxes(which).isUsable;
    };
    auto loadBoxes = [&](Ptr buffer, Barrier full, Val step) {
      Val bytes = 0;
      for (Side which : bothSides)
        bytes = bytes + select(isBoxed(which, step),
                               plan.getColumns(which) * slabRowBytes, 0);
      full.arriveExpecting(bytes);
      for (Side which : bothSides)
        kb.when(isBoxed(which, step), [&] {
          for (int first = 0; first < plan.getColumns(which); first += side)
            loadBox(getFactor(buffer, which) + first * side,
                    getBoxes(which).map,
                    {tile.getFirstColumn(which) + first,
                     tile.terms.firstRow + step * side, 0},
                    full);
        });
    };
    kb.forEach(ceilDiv(tile.terms.rows, side), [&](Val step) {
      ring.fill([&](Ptr buffer, Barrier full) {
        kb.when(equal(warp, 0),
                [&] { onLeader(kb, [&] { loadBoxes(buffer, full, step); }); });
        for (auto [which, copy] : llvm::zip_equal(bothSides, copies))
          kb.when(isBoxed(which, step), nullptr,
                  [&] { copy.start(getFactor(buffer, which), step); });
        full.arriveAfterCopies();
      });
    });
  }

  /// The loads are a few steps ahead of the sums, so these arrive just in time.
  void prefetchOnto(const OuterTile &tile) {
    constexpr int lineBytes = 128;
    TensorRef onto = kernel.getTensor(op.getOnto());
    Val row = tile.top + getThreadIndex(kb);
    Val end = min(tile.left + plan.tile.columns, plan.width);
    kb.when((row < plan.height) & equal(writer.getParts(), 1), [&] {
      kb.forEach({tile.left, end, lineBytes / sizeOf(onto.data.element)},
                 [&](Val column) {
                   prefetch(onto.at(
                       getOuterIndices(plan, tile.terms.expert, row, column)));
                 });
    });
  }

  /// Starts `depth` terms of a step, from its term `first` on.
  Vals startProducts(Val stage, Val first, int depth, const Vals &sums) {
    Ptr buffer = ring.getBuffer(stage) + first * slabRowBytes;
    Ptr ownRows = getFactor(buffer, Side::Lhs) + (warp / 4 - 1) * (side * side);
    Ptr columns = getFactor(buffer, Side::Rhs);
    beginProducts(kb);
    Vals next = multiplySlabs({ownRows, /*transposed=*/true},
                              {columns, /*transposed=*/true}, sums, depth);
    commitProducts(kb);
    return next;
  }

  Vals multiply(Val terms) {
    constexpr int noStage = -1, wgmmaDepth = 16;
    auto take = [&](Val isAllBoxes) {
      Val stage = ring.take();
      kb.when(isAllBoxes, nullptr, [&] { fenceSharedProxy(kb); });
      return stage;
    };
    auto release = [&](Val stage) {
      kb.when(differ(stage, noStage), [&] { ring.release(stage); });
    };

    // A step starts before the last has ended, and frees that one's buffer.
    Vals sums = pin(Vals(plan.tile.columns / 2, kb.f32(0)));
    sums.push_back(noStage);
    sums = kb.loop(terms / side, sums, [&](Val, Vals carried) {
      Val last = carried.pop_back_val();
      Val stage = take(boxes[0].isUsable & boxes[1].isUsable);
      carried = startProducts(stage, 0, side, carried);
      awaitProducts(kb, 1);
      release(last);
      carried.push_back(stage);
      return carried;
    });
    Val lastWhole = sums.pop_back_val();

    // A short step skips the runs of zeros at its end.
    Val rest = terms % side;
    Val stage = kb.choose(
        rest > 0, [&] { return Vals{take(/*isAllBoxes=*/0)}; },
        [&] { return Vals{noStage}; })[0];
    sums = kb.loop({0, rest, wgmmaDepth}, sums, [&](Val first, const Vals &s) {
      return startProducts(stage, first, wgmmaDepth, s);
    });
    awaitProducts(kb, 0);
    release(lastWhole);
    release(stage);
    return pin(sums);
  }

  /// Each warp writes its 16 rows by itself, through its own staging memory.
  void write(ArrayRef<Val> sums, OuterTile tile, const Staging &staging) {
    tile.top = tile.top + (warp - loadingWarps) * warpRows;
    kb.when(tile.top < plan.height, [&] {
      kb.when(
          resultMap ? equal(writer.getParts(), 1) : 0,
          [&] { storeBoxes(sums, tile, staging); },
          [&] { writeStaged(sums, tile, staging); });
    });
  }

  /// Calls `finish` on the sums of each run of `columns` that is in the result.
  void forEachRun(ArrayRef<Val> sums, const OuterTile &tile, int columns,
                  function_ref<void(int first, ArrayRef<Val>)> finish) {
    bool isWhole = plan.width % plan.tile.columns == 0;
    for (int first = 0; first < plan.tile.columns; first += columns)
      kb.when(isWhole ? 1 : tile.left + first < plan.width,
              [&] { finish(first, sums.slice(first / 2, columns / 2)); });
  }

  Vals getPieces(ArrayRef<Val> sums, Type element) {
    Vals pieces;
    for (size_t i = 0; i < sums.size(); i += 2)
      pieces.push_back(kb.convert(kb.fromLanes(sums.slice(i, 2)), element));
    return pieces;
  }

  void storeBoxes(ArrayRef<Val> sums, const OuterTile &tile,
                  const Staging &staging) {
    Type element = op.getType().getElementType();
    forEachRun(sums, tile, side, [&](int first, ArrayRef<Val> run) {
      Vals pieces = getPieces(run, element);
      Box box(staging.take().as(element));
      for (size_t i = 0; i < pieces.size(); i += Box::piecesAtOnce)
        box.write(i, ArrayRef(pieces).slice(i, Box::piecesAtOnce));
      staging.publish();
      onLeader(kb, [&] {
        storeBox(*resultMap, {tile.left + first, tile.top, tile.terms.expert},
                 box.data);
      });
      commitStores(kb);
    });
  }

  void writeStaged(ArrayRef<Val> sums, const OuterTile &tile,
                   const Staging &staging) {
    SharedTile staged{staging.data.as(kb.getF32Type()), warpRows,
                      layout.boxes * slabRowBytes / 4};
    forEachRun(sums, tile, staged.columns, [&](int first, ArrayRef<Val> run) {
      for (auto [i, piece] : llvm::enumerate(getPieces(run, kb.getF32Type())))
        staged.at(getPieceRow(Warp(kb), i), getPieceColumn(Warp(kb), i, 2))
            .store(piece, 8);
      Warp(kb).synchronize();
      writer.write(staged, {tile.terms, tile.part, tile.top, tile.left + first},
                   Warp(kb).thread, warpSize);
      Warp(kb).synchronize();
    });
  }

  DeviceKernel kernel;
  KernelBuilder &kb;
  const OuterPlan &plan;
  OuterProductOp op;
  OuterLayout layout;
  Ptr shared;
  Val warp;
  Ring ring;
  OuterSums writer;
  OuterQueue queue;
  std::array<BoxedFactor, 2> boxes;
  /// For a 16-bit result that is just the sums.
  std::optional<Val> resultMap;
};
} // namespace

void hopper::runOuterProduct(Host &host, DeviceModule &device,
                             const OuterPlan &plan) {
  OuterQueue::reset(host);
  OuterKernel(host, device, plan).generate().enqueue(host);
}
