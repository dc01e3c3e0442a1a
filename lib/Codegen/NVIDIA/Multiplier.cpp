// The inner product of a matmul on a GPU: by tensor cores, or in true f32.

#include "Multiplier.h"
#include "Instructions.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

namespace {
/// Each warp has a rectangle of the tile, in squares of 16 x 16.
class TensorCores : public Multiplier {
public:
  TensorCores(KernelBuilder &kb, const MatmulPlan &plan, const TilePlan &tile)
      : kb(kb), plan(plan), depth(tile.depth) {
    int warpsDown = tile.rows > side ? 2 : 1;
    int warpsAcross = TilePlan::threads / warpSize / warpsDown;
    down = tile.rows / warpsDown / side;
    across = tile.columns / warpsAcross / side;
    Val warp = getThreadIndex(kb) / warpSize;
    lane = getThreadIndex(kb) % warpSize;
    top = warp / warpsAcross * (down * side);
    left = warp % warpsAcross * (across * side);
  }

  Vals multiply(const SharedTile &rows, const SharedTile &weights,
                Vals sums) const override {
    for (int k = 0; k < depth; k += side) {
      SmallVector<Vals> b;
      for (int j = 0; j < across; ++j)
        b.push_back(loadWeights(weights, left + j * side, k));
      for (int i = 0; i < down; ++i) {
        Vals a = loadMatrices(
            rows.at(top + i * side + lane % 16, lane / 16 * 8 + k), false);
        for (int j = 0; j < 2 * across; ++j) {
          MutableArrayRef<Val> four =
              MutableArrayRef(sums).slice(getFirstSum(i, j), 4);
          llvm::copy(multiplyMatrices(
                         plan.lhs, a,
                         ArrayRef(b[j / 2]).slice(size_t(j % 2) * 2, 2), four),
                     four.begin());
        }
      }
    }
    return sums;
  }

  void drain(ArrayRef<Val> sums, Sink sink) const override {
    for (int i = 0; i < down; ++i)
      for (int j = 0; j < 2 * across; ++j)
        for (size_t half = 0; half < 2; ++half)
          sink(top + (i * side + half * 8) + lane / 4,
               left + j * 8 + lane % 4 * 2,
               kb.fromLanes(sums.slice(getFirstSum(i, j) + 2 * half, 2)));
  }

private:
  static constexpr int side = 16;

  /// Of the 16 x 8 block that is `i` down and `j` across.
  size_t getFirstSum(int i, int j) const {
    return size_t(i * 2 * across + j) * 4;
  }

  /// The two words for each of two blocks of eight columns.
  Vals loadWeights(const SharedTile &weights, Val column, int k) const {
    if (plan.layout == Layout::InOut)
      return loadMatrices(weights.at(lane % 16 + k, column + lane / 16 * 8),
                          true);
    return loadMatrices(
        weights.at(column + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8 + k),
        false);
  }

  KernelBuilder &kb;
  const MatmulPlan &plan;
  int depth, down, across;
  Val lane, top, left;
};

/// Threads form a grid of 8 x 16, and each has every eighth row. They read four
/// values at once: along the depth, or for `in_out` weights along the columns.
class MultiplyAdds : public Multiplier {
public:
  MultiplyAdds(KernelBuilder &kb, const MatmulPlan &plan, const TilePlan &tile)
      : kb(kb), depth(tile.depth), down(tile.rows / gridRows),
        across(tile.columns / gridColumns),
        run(plan.layout == Layout::InOut ? quad : 1),
        y(getThreadIndex(kb) / gridColumns),
        x(getThreadIndex(kb) % gridColumns) {}

  Vals multiply(const SharedTile &rows, const SharedTile &weights,
                Vals sums) const override {
    return kb.loop({0, depth, quad}, sums, [&](Val k, Vals running) {
      // b[j * quad + d] is column j at depth k + d.
      Vals b(size_t(across) * quad);
      for (int j = 0; j < across; j += run)
        for (int d = 0; d < run; ++d) {
          Val four = run == 1 ? loadQuad(weights.at(getColumn(j), k))
                              : loadQuad(weights.at(k + d, getColumn(j)));
          for (int q = 0; q < quad; ++q)
            b[run == 1 ? j * quad + q : (j + q) * quad + d] = kb.lane(four, q);
        }
      for (int i = 0; i < down; ++i) {
        Val four = loadQuad(rows.at(getRow(i), k));
        for (int d = 0; d < quad; ++d) {
          Val a = kb.lane(four, d);
          for (int j = 0; j < across; ++j)
            running[i * across + j] =
                fma(a, b[j * quad + d], running[i * across + j]);
        }
      }
      return running;
    });
  }

  void drain(ArrayRef<Val> sums, Sink sink) const override {
    for (int i = 0; i < down; ++i)
      for (int j = 0; j < across; j += run)
        sink(getRow(i), getColumn(j),
             kb.fromLanes(sums.slice(i * across + j, run)));
  }

private:
  static constexpr int gridRows = 8, gridColumns = 16, quad = 4;

  Val getRow(int i) const { return y + i * gridRows; }
  /// For `j` a multiple of `run`.
  Val getColumn(int j) const { return x * run + j * gridColumns; }
  Val loadQuad(Ptr at) const {
    return kb.f32(at.load(quad, quad * sizeOf(at.element)));
  }

  KernelBuilder &kb;
  int depth, down, across;
  int run; ///< The neighbouring columns that a thread has.
  Val y, x;
};
} // namespace

std::unique_ptr<Multiplier> Multiplier::create(KernelBuilder &kb,
                                               const MatmulPlan &plan,
                                               const TilePlan &tile) {
  if (plan.usesTensorCores)
    return std::make_unique<TensorCores>(kb, plan, tile);
  return std::make_unique<MultiplyAdds>(kb, plan, tile);
}
