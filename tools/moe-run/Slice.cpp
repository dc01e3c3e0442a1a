// Maps the elements that a rank holds to those of the whole tensor.

#include "Slice.h"

using namespace llvm;
using namespace moe;

Shape moe::getWholeShape(ArrayRef<int64_t> own, const MoePlacement &placement,
                         const Grid &grid) {
  Shape whole(own);
  auto widen = [&](int axis, int64_t parts) {
    if (axis >= 0 && whole[axis] != MOE_DYNAMIC)
      whole[axis] *= parts;
  };
  widen(placement.expertAxis, grid.expert);
  widen(placement.tensorAxis, grid.tensor);
  if (placement.kind == MoeHoldsTokens)
    widen(0, grid.countShards());
  if (placement.kind == MoeHoldsLocal)
    whole.insert(whole.begin(), grid.countShards());
  return whole;
}

Slice::Slice(ArrayRef<int64_t> whole, const MoePlacement &placement,
             const Grid &grid, int rank, Range rows) {
  for (int64_t size : whole)
    axes.push_back({size, 1, size, {0, size}});
  auto cut = [&](int axis, int64_t part, int64_t parts, int64_t blocks) {
    if (axis < 0)
      return;
    // The tensor axis may cut what the expert axis has left.
    Range left = axes[axis].kept;
    int64_t spacing = left.count / blocks, count = spacing / parts;
    axes[axis] = {
        whole[axis], blocks, spacing, {left.first + part * count, count}};
  };
  cut(placement.expertAxis, grid.getExpertRun(rank), grid.expert, 1);
  cut(placement.tensorAxis, grid.getTensorSlice(rank), grid.tensor,
      placement.blocks);
  if (placement.kind == MoeHoldsLocal)
    cut(0, grid.getShard(rank), grid.countShards(), 1);
  if (placement.kind == MoeHoldsTokens)
    axes[0].kept = rows;
}

Shape Slice::getShape() const {
  return map_to_vector<4>(
      axes, [](const Axis &axis) { return axis.blocks * axis.kept.count; });
}

Error Slice::forEachRun(Range own,
                        function_ref<Error(int64_t, Range)> visit) const {
  // A run ends with a block of the last axis that is cut.
  int64_t runLength = 1;
  for (const Axis &axis : reverse(axes)) {
    bool isCut = axis.blocks * axis.kept.count != axis.size;
    runLength *= isCut ? axis.kept.count : axis.size;
    if (isCut)
      break;
  }
  for (int64_t done = 0; done < own.count;) {
    int64_t rest = own.first + done, stride = 1;
    Range run{0, std::min(runLength - rest % runLength, own.count - done)};
    for (const auto &[size, blocks, spacing, kept] : reverse(axes)) {
      int64_t index = rest % (blocks * kept.count);
      rest /= blocks * kept.count;
      run.first += stride * (index / kept.count * spacing + kept.first +
                             index % kept.count);
      stride *= size;
    }
    if (Error error = visit(done, run))
      return error;
    done += run.count;
  }
  return Error::success();
}
