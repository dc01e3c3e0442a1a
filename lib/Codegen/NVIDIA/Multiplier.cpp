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
  TensorCores(KernelBuilder &kb, const Operands &operands, const TilePlan &tile)
      : kb(kb), operands(operands), depth(tile.depth) {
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
        Vals a = loadRows(rows, top + i * side, k);
        for (int j = 0; j < 2 * across; ++j) {
          MutableArrayRef<Val> four =
              MutableArrayRef(sums).slice(getFirstSum(i, j), 4);
          llvm::copy(multiplyMatrices(
                         operands.tensorCoreElement, a,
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

  /// Loads the quarters of a square, going down it first or `acrossFirst`.
  Vals loadSquare(const SharedTile &tile, Val row, Val column, bool acrossFirst,
                  bool transposed) const {
    Val second = lane / 8 % 2 * 8, third = lane / 16 * 8;
    return loadMatrices(acrossFirst
                            ? tile.at(row + third + lane % 8, column + second)
                            : tile.at(row + lane % 16, column + third),
                        transposed);
  }

  Vals loadRows(const SharedTile &rows, Val row, int k) const {
    return operands.rowsDepthFirst ? loadSquare(rows, k, row, true, true)
                                   : loadSquare(rows, row, k, false, false);
  }

  /// The two words for each of two blocks of eight columns.
  Vals loadWeights(const SharedTile &weights, Val column, int k) const {
    return operands.weightsDepthFirst
               ? loadSquare(weights, k, column, false, true)
               : loadSquare(weights, column, k, true, false);
  }

  KernelBuilder &kb;
  Operands operands;
  int depth, down, across;
  Val lane, top, left;
};

/// Each warp has one slice of a tile of 8 x 8, as the upper half of 16 x 8.
class ThinTensorCores : public Multiplier {
public:
  ThinTensorCores(KernelBuilder &kb, const Operands &operands,
                  const TilePlan &tile)
      : kb(kb), operands(operands), depth(tile.depth / tile.slices),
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
      Vals b = operands.weightsDepthFirst
                   ? loadMatrices(weights.at(first + lane, 0), true)
                   : loadAlongRows(weights);
      for (size_t i : {0, 2})
        sums = multiplyMatrices(operands.tensorCoreElement,
                                {a[i], noRows, a[i + 1], noRows},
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
  Operands operands;
  int depth;
  Val slice, lane;
};

/// The depth that multiply-adds take at a time.
constexpr int quad = 4;

/// A thread's share of a tile's rows, or of its columns. It reads up to four
/// values at once: along the depth, or else a run of neighbours.
struct Share {
  Share(int size, int mostThreads, bool depthFirst, Val place)
      : threads(std::min(size, mostThreads)), count(size / threads),
        run(depthFirst ? std::min(count, quad) : 1), depthFirst(depthFirst),
        thread(place % threads) {}

  /// The place in the tile of this thread's number `i`.
  Val locate(int i) const {
    return thread * run + (i / run * run * threads + i % run);
  }

  /// Gives the run from number `i` on, each at the depths from `k` on.
  Vals load(const SharedTile &tile, int i, Val k) const {
    KernelBuilder &kb = k.getBuilder();
    int lanes = depthFirst ? run : quad;
    Vals values(size_t(run) * quad);
    for (int d = 0; d < (depthFirst ? quad : 1); ++d) {
      Ptr at = depthFirst ? tile.at(k + d, locate(i)) : tile.at(locate(i), k);
      Val some = kb.f32(at.load(lanes, lanes * sizeOf(at.element)));
      for (int q = 0; q < lanes; ++q)
        values[depthFirst ? q * quad + d : q] = kb.lane(some, q);
    }
    return values;
  }

  int threads, count, run;
  bool depthFirst;
  Val thread;
};

/// A slice's threads form a grid of up to 8 x 16, which is repeated over the
/// tile.
class MultiplyAdds : public Multiplier {
public:
  MultiplyAdds(KernelBuilder &kb, const Operands &operands,
               const TilePlan &tile)
      : kb(kb), depth(tile.depth / tile.slices),
        across(tile.columns, 16, operands.weightsDepthFirst,
               getThreadIndex(kb)),
        down(tile.rows, 8, operands.rowsDepthFirst,
             getThreadIndex(kb) / across.threads),
        slice(tile.slices > 1
                  ? getThreadIndex(kb) / (down.threads * across.threads)
                  : 0) {}

  Vals multiply(const SharedTile &rows, const SharedTile &weights,
                Vals sums) const override {
    return kb.loop({0, depth, quad}, sums, [&](Val inSlice, Vals running) {
      Val k = slice * depth + inSlice;
      Vals a, b;
      for (int j = 0; j < across.count; j += across.run)
        b.append(across.load(weights, j, k));
      for (int i = 0; i < down.count; ++i) {
        if (i % down.run == 0)
          a.append(down.load(rows, i, k));
        for (int d = 0; d < quad; ++d)
          for (int j = 0; j < across.count; ++j) {
            Val &sum = running[i * across.count + j];
            sum = fma(a[i * quad + d], b[j * quad + d], sum);
          }
      }
      return running;
    });
  }

  void drain(ArrayRef<Val> sums, Sink sink) const override {
    for (int i = 0; i < down.count; ++i)
      for (int j = 0; j < across.count; j += across.run)
        sink(slice * (down.count * down.threads) + down.locate(i),
             across.locate(j),
             kb.fromLanes(sums.slice(i * across.count + j, across.run)));
  }

private:
  KernelBuilder &kb;
  int depth;
  Share across, down;
  Val slice;
};
} // namespace

std::unique_ptr<Multiplier> Multiplier::create(KernelBuilder &kb,
                                               const Operands &operands,
                                               const TilePlan &tile) {
  if (!operands.tensorCoreElement)
    return std::make_unique<MultiplyAdds>(kb, operands, tile);
  if (tile.slices > 1)
    return std::make_unique<ThinTensorCores>(kb, operands, tile);
  return std::make_unique<TensorCores>(kb, operands, tile);
}
