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
    int warpsAcross = tile.threads / warpSize / warpsDown;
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

/// Each warp has one slice of a tile of 8 x 8, as the upper half of 16 x 8.
class ThinTensorCores : public Multiplier {
public:
  ThinTensorCores(KernelBuilder &kb, const MatmulPlan &plan,
                  const TilePlan &tile)
      : kb(kb), plan(plan), depth(tile.depth / tile.slices),
        slice(getThreadIndex(kb) / warpSize),
        lane(getThreadIndex(kb) % warpSize) {}

  Vals multiply(const SharedTile &rows, const SharedTile &weights,
                Vals sums) const override {
    Val noRows = kb.i32(0);
    sums.append(2, kb.f32(0));
    // The four matrices of a load follow each other along the depth.
    for (int k = 0; k < depth; k += 32) {
      Val first = slice * depth + k;
      auto loadAlongRows = [&](const SharedTile &tile) {
        return loadMatrices(tile.at(lane % 8, first + lane / 8 * 8), false);
      };
      Vals a = loadAlongRows(rows);
      Vals b = plan.layout == Layout::InOut
                   ? loadMatrices(weights.at(first + lane, 0), true)
                   : loadAlongRows(weights);
      for (size_t i : {0, 2})
        sums = multiplyMatrices(plan.lhs, {a[i], noRows, a[i + 1], noRows},
                                ArrayRef(b).slice(i, 2), sums);
    }
    sums.truncate(2);
    return sums;
  }

  void drain(ArrayRef<Val> sums, Sink sink) const override {
    sink(slice * 8 + lane / 4, lane % 4 * 2, kb.fromLanes(sums));
  }

private:
  KernelBuilder &kb;
  const MatmulPlan &plan;
  int depth;
  Val slice, lane;
};

/// A slice's threads form a grid of up to 8 x 16, which is repeated over the
/// tile. They read up to four values at once: along the depth, or for `in_out`
/// weights along the columns.
class MultiplyAdds : public Multiplier {
public:
  MultiplyAdds(KernelBuilder &kb, const MatmulPlan &plan, const TilePlan &tile)
      : kb(kb), inOut(plan.layout == Layout::InOut),
        gridRows(std::min(tile.rows, 8)),
        gridColumns(std::min(tile.columns, 16)),
        depth(tile.depth / tile.slices), down(tile.rows / gridRows),
        across(tile.columns / gridColumns),
        run(inOut ? std::min(across, quad) : 1),
        slice(tile.slices > 1 ? getThreadIndex(kb) / (gridRows * gridColumns)
                              : 0),
        y(getThreadIndex(kb) / gridColumns % gridRows),
        x(getThreadIndex(kb) % gridColumns) {}

  Vals multiply(const SharedTile &rows, const SharedTile &weights,
                Vals sums) const override {
    return kb.loop({0, depth, quad}, sums, [&](Val inSlice, Vals running) {
      Val k = slice * depth + inSlice;
      // b[j * quad + d] is column j at depth k + d.
      Vals b(size_t(across) * quad);
      for (int j = 0; j < across; j += run)
        for (int d = 0; d < (inOut ? quad : 1); ++d) {
          Val some = inOut ? load(weights.at(k + d, getColumn(j)), run)
                           : load(weights.at(getColumn(j), k), quad);
          for (int q = 0; q < some.getLanes(); ++q)
            b[inOut ? (j + q) * quad + d : j * quad + q] = kb.lane(some, q);
        }
      for (int i = 0; i < down; ++i) {
        Val four = load(rows.at(getRow(i), k), quad);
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
        sink(slice * (down * gridRows) + getRow(i), getColumn(j),
             kb.fromLanes(sums.slice(i * across + j, run)));
  }

private:
  static constexpr int quad = 4;

  Val getRow(int i) const { return y + i * gridRows; }
  /// For `j` a multiple of `run`.
  Val getColumn(int j) const { return x * run + j * gridColumns; }
  Val load(Ptr at, int lanes) const {
    return kb.f32(at.load(lanes, lanes * sizeOf(at.element)));
  }

  KernelBuilder &kb;
  bool inOut;
  int gridRows, gridColumns, depth, down, across;
  int run; ///< The neighbouring columns that a thread has.
  Val slice, y, x;
};
} // namespace

std::unique_ptr<Multiplier> Multiplier::create(KernelBuilder &kb,
                                               const MatmulPlan &plan,
                                               const TilePlan &tile) {
  if (!plan.usesTensorCores)
    return std::make_unique<MultiplyAdds>(kb, plan, tile);
  if (tile.slices > 1)
    return std::make_unique<ThinTensorCores>(kb, plan, tile);
  return std::make_unique<TensorCores>(kb, plan, tile);
}
