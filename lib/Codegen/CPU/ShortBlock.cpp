// Multiplies a few rows by plain weights. Repacking would cost more than the
// product, so the weights stream through once, in the order in which they lie.

#include "Matmul.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

namespace {
class ShortKernel {
public:
  ShortKernel(Kernel &kernel, MatmulStageOp op, const MatmulPlan &plan,
              WeightReader &weights, const ShortProduct &product, int height)
      : kb(kernel.kb), plan(plan), tile(plan.tile), weights(weights),
        product(product), pass(product.pass),
        zero(kb.constant(kb.withLanes(kb.getF32Type(), tile.lanes), 0)) {
    for (int r = 0; r < height; ++r)
      rows.push_back(
          getTermRow(kernel, op, pass.strip.term, product.block.firstRow + r));
  }

  /// The lanes run along the depth of one column of each vector at a time.
  void multiplyOutIn() {
    int unitDepth = int(tile.getUnitDepth()),
        tail = int(plan.depth % unitDepth);
    kb.forEach(pass.strip.panels, [&](Val i) {
      WeightReader::Chunk chunk = weights.getChunk(pass, i);
      WeightReader::Chunk next = weights.getNextChunk(pass, i);
      kb.forEach(tile.lanes, [&](Val lane) {
        auto add = [&](Val depth, int count, Vals sums) {
          auto load = [&](Ptr from) {
            return kb.padWithZeros((from + depth).load(count), unitDepth);
          };
          for (int v = 0; v < 2; ++v) {
            prefetchLine(weights.getPlainColumn(next, v, lane) + depth);
            Val column = load(weights.getPlainColumn(chunk, v, lane));
            for (auto [r, row] : llvm::enumerate(rows))
              sums[2 * r + v] = addUnit(sums[2 * r + v], load(row), column);
          }
          return sums;
        };
        Vals totals = kb.loop({0, plan.depth - tail, unitDepth},
                              Vals(2 * rows.size(), zero),
                              [&](Val depth, const Vals &sums) {
                                return add(depth, unitDepth, sums);
                              });
        if (tail)
          totals = add(plan.depth - tail, tail, totals);
        for (auto [n, total] : llvm::enumerate(totals)) {
          Ptr at = product.getSums(i) + (lane + n * tile.lanes);
          Val sum = kb.reduceLanes(total, std::plus());
          at.store(pass.strip.term == 0 ? sum : at.load() + sum);
        }
      });
    });
  }

  /// A few rows of weights at a time are added across the whole strip, whose
  /// sums stay in L1.
  void multiplyInOut() {
    if (pass.strip.term == 0)
      kb.forEach(pass.strip.panels, [&](Val i) {
        for (size_t n = 0; n < 2 * rows.size(); ++n)
          (product.getSums(i) + n * tile.lanes).store(zero);
      });
    int64_t whole = plan.depth - plan.depth % depthsAtOnce;
    kb.forEach({0, whole, depthsAtOnce},
               [&](Val depth) { addDepths(depth, depthsAtOnce); });
    if (whole < plan.depth)
      addDepths(whole, int(plan.depth - whole));
  }

private:
  static constexpr int depthsAtOnce = 4, depthsAhead = 8;

  /// `sums` plus the products of one unit's depths of a row and a column.
  Val addUnit(Val sums, Val row, Val column) {
    if (tile.engine != Engine::Fma)
      return dotPairs(sums, row, column);
    for (int half = 0; half < tile.getWordDepth(); ++half) {
      auto widen = [&](Val values) {
        return kb.f32(kb.slice(values, half * tile.lanes, tile.lanes));
      };
      Val factor = widen(row);
      sums = fma(factor, widen(column), sums);
    }
    return sums;
  }

  /// Fetches one depth of a panel, and gives the panel and the depth that come
  /// next in memory, which is quickest when read in order.
  Vals fetchPanelRow(Val i, Val depth) {
    int64_t columns = tile.getPanelSums() / plan.products;
    for (int product = 0; product < plan.products; ++product) {
      PlainMatrix matrix =
          weights.getMatrix(weights.getChunk(pass, i), product);
      prefetchElements(matrix.at((pass.strip.firstPanel + i) * columns, depth),
                       columns * matrix.columnStride);
    }
    Val wraps = equal(i + 1, pass.strip.panels);
    return {select(wraps, 0, i + 1), select(wraps, depth + 1, depth)};
  }

  void addDepths(Val depth, int count) {
    Vals factors;
    for (Ptr row : rows)
      for (int d = 0; d < count; ++d)
        factors.push_back(kb.f32((row + (depth + d)).load()));
    int tail = int(plan.width % tile.lanes);
    Vals ahead{0, depth + depthsAhead};
    kb.loop(pass.strip.panels, ahead, [&](Val i, Vals cursor) {
      for (int d = 0; d < count; ++d)
        cursor = fetchPanelRow(cursor[0], cursor[1]);
      for (int v = 0; v < 2; ++v) {
        PlainMatrix matrix = weights.getMatrix(weights.getChunk(pass, i), v);
        Val column =
            weights.getVector(pass.strip.firstPanel + i, v) * tile.lanes;
        auto load = [&](int columns) {
          return llvm::map_to_vector(llvm::seq(count), [&](int d) {
            Val loaded = matrix.at(column, depth + d)
                             .loadStrided(columns, matrix.columnStride);
            return kb.padWithZeros(kb.f32(loaded), tile.lanes);
          });
        };
        Vals values = kb.choose(
            tail == 0 ? Val(1) : column < plan.width - tail,
            [&] { return load(tile.lanes); }, [&] { return load(tail); });
        for (size_t r = 0; r < rows.size(); ++r) {
          Ptr at = product.getSums(i) + (2 * r + v) * tile.lanes;
          Val sum = at.load(tile.lanes);
          for (int d = 0; d < count; ++d)
            sum = fma(factors[r * count + d], values[d], sum);
          at.store(sum);
        }
      }
      return cursor;
    });
  }

  KernelBuilder &kb;
  const MatmulPlan &plan;
  const TileShape &tile;
  WeightReader &weights;
  const ShortProduct &product;
  const DepthPass &pass;
  Val zero;
  SmallVector<Ptr> rows;
};
} // namespace

void cpu::multiplyShortBlock(Kernel &kernel, MatmulStageOp op,
                             const MatmulPlan &plan, WeightReader &weights,
                             const ShortProduct &product) {
  kernel.kb.specialize(product.block.rows, 1, plan.shortRows, [&](int height) {
    ShortKernel shortKernel(kernel, op, plan, weights, product, height);
    if (plan.layout == Layout::OutIn)
      shortKernel.multiplyOutIn();
    else
      shortKernel.multiplyInOut();
  });
}
