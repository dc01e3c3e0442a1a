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

Val nvidia::sumNeighbours(const Warp &warp, Val values, int threads) {
  KernelBuilder &kb = values.getBuilder();
  for (int lanes = values.getLanes() / 2; lanes > 0; lanes /= 2) {
    Val even = kb.shuffle(values, values, lanes, [](int i) { return 2 * i; });
    values = even +
             kb.shuffle(values, values, lanes, [](int i) { return 2 * i + 1; });
  }
  for (int distance = 1; distance < threads; distance *= 2)
    values = values + warp.exchange(values, distance);
  return values;
}

void StagedSums::finish(Kernel &kernel, MatmulStageOp op, const RowTile &place,
                        Val firstColumn, Val thread, int threads) const {
  using Output = MatmulStageOp::Output;
  KernelBuilder &kb = kernel.kb;
  int64_t width = op.getWidth();
  int lanes = int(std::gcd(width, std::min(columns, mostLanes)));
  SmallVector<Output> rowSums;
  for (const Output &output : op.getOutputs())
    if (output.kind == Output::RowSums)
      rowSums.push_back(output);
    else
      lanes = std::min(
          lanes, 16 / int(sizeOf(output.tensor.getType().getElementType())));

  // Gives the terms of the row sums.
  auto finishRun = [&](Val r, Val c) {
    OutputPlace at{place.firstRow + r, firstColumn + c, place.expert};
    Vals sums = loadSums(kb, *this, int(op.countSums()), r, c, lanes), terms;
    overlapLoads(kb, [&] {
      Vals yielded = emitEpilogue(kernel, op, sums, at);
      storeElements(kernel, op, yielded, at);
      for (const Output &output : rowSums)
        terms.push_back(yielded[output.firstValue]);
    });
    return terms;
  };
  auto noTerms = [&] {
    return Vals(rowSums.size(), kb.splat(kb.f32(0), lanes));
  };

  int runs = columns / lanes;
  Val live = place.rows * runs;
  Val end = rowSums.empty() ? live : roundUp(live, warpSize);
  kb.forEach({thread, end, threads}, [&](Val i) {
    Val r = i / runs, c = i % runs * lanes, column = firstColumn + c;
    Val isLive =
        rowSums.empty() ? column < width : (column < width) & (i < live);
    Vals terms = kb.choose(isLive, [&] { return finishRun(r, c); }, noTerms);
    for (auto [output, term] : llvm::zip_equal(rowSums, terms)) {
      constexpr int summed = MatmulStageOp::summedColumns;
      Val total = sumNeighbours(Warp(kb), term, summed / lanes);
      kb.when(isLive & equal(c % summed, 0), [&] {
        kernel.getTensor(output.tensor)
            .store({place.firstRow + r, column / summed}, total);
      });
    }
  });
}
