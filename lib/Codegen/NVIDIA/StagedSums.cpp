// Deals runs of a tile's result columns to threads.

#include "StagedSums.h"
#include "../Bodies.h"
#include "OverlapLoads.h"

#include <numeric>

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

/// Each product's sums for `lanes` result columns.
static Vals loadSums(KernelBuilder &kb, const StagedSums &staged, int products,
                     Val row, Val column, int lanes) {
  int64_t alignment = std::min(lanes * 4, 16);
  Vals sums;
  if (staged.interleaved) {
    Val both = staged.at(row, column * 2).load(2 * lanes, alignment);
    for (int product = 0; product < 2; ++product)
      sums.push_back(kb.shuffle(both, both, lanes,
                                [&](int i) { return 2 * i + product; }));
    return sums;
  }
  for (int product = 0; product < products; ++product)
    sums.push_back(staged.at(row, column + product * staged.columns)
                       .load(lanes, alignment));
  return sums;
}

void StagedSums::finish(Kernel &kernel, MatmulStageOp op, const RowTile &place,
                        Val firstColumn, Val thread, int threads) const {
  KernelBuilder &kb = kernel.kb;
  TensorRef result = kernel.getTensor(op.getResult(0));
  int64_t width = result.shape[1];
  int lanes = std::gcd(std::min(columns, mostLanes),
                       int(std::gcd(width, 16 / sizeOf(result.data.element))));
  int runs = columns / lanes, products = int(op.getWeights().size());
  kb.forEach({thread, place.rows * runs, threads}, [&](Val i) {
    Val r = i / runs, c = i % runs * lanes;
    Val row = place.firstRow + r, column = firstColumn + c;
    kb.when(column < width, [&] {
      Vals sums = loadSums(kb, *this, products, r, c, lanes);
      overlapLoads(kb, [&] {
        result.store({row, column},
                     emitEpilogue(kernel, op, sums, {row, column, place.expert})
                         .front());
      });
    });
  });
}
