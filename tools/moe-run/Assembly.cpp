// Joins, stacks or sums the pieces of a result, as its placement says.

#include "Assembly.h"

#include "moe/Checkpoint/Checkpoint.h"
#include "moe/Checkpoint/Files.h"

using namespace llvm;
using namespace moe;

Expected<Assembly> Assembly::create(DType dtype, ArrayRef<int64_t> shape,
                                    const MoePlacement &placement,
                                    const Grid &grid) {
  bool widens = placement.kind == MoeHoldsPartial &&
                is_contained({DType::BF16, DType::F16}, dtype);
  Tensor whole(hostDevice, widens ? DType::F32 : dtype, shape);
  if (Error error = allocateAll(&whole))
    return error;
  return Assembly(dtype, std::move(whole), placement, grid);
}

bool Assembly::needs(int rank, const MoePlacement &placement,
                     const Grid &grid) {
  bool isOfShard =
      is_contained({MoeHoldsTokens, MoeHoldsLocal}, placement.kind);
  bool variesByRun = isOfShard || placement.expertAxis >= 0 ||
                     placement.kind == MoeHoldsPartial;
  bool variesBySlice =
      (isOfShard && grid.sequence) || placement.tensorAxis >= 0;
  return (variesByRun || grid.getExpertRun(rank) == 0) &&
         (variesBySlice || grid.getTensorSlice(rank) == 0);
}

template <typename Element>
static void addAs(const void *terms, void *sums, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    static_cast<Element *>(sums)[i] += static_cast<const Element *>(terms)[i];
}

static void addElements(DType from, const void *terms, DType to, void *sums,
                        int64_t count) {
  std::vector<char> wide(count * getBitWidth(to) / 8);
  convertElements(from, terms, to, wide.data(), count);
  auto add = to == DType::F32   ? addAs<float>
             : to == DType::F64 ? addAs<double>
             : to == DType::I64 ? addAs<uint64_t>
             : to == DType::I32 ? addAs<uint32_t>
                                : addAs<uint8_t>;
  add(wide.data(), sums, count);
}

Error Assembly::add(int rank, StringRef piece) {
  if (!needs(rank, placement, grid))
    return Error::success();
  ArrayRef<int64_t> shape = whole.getShape();
  int64_t bytes = getBitWidth(dtype) / 8, count = piece.size() / bytes;
  Range rows{rowsAdded, 0};
  if (placement.kind == MoeHoldsTokens && count > 0)
    rows.count =
        std::min(count / std::max<int64_t>(product_of(shape.drop_front()), 1),
                 shape[0] - rowsAdded);
  rowsAdded += rows.count;
  Slice slice(shape, placement, grid, rank, rows);
  if (count != product_of(slice.getShape()))
    return makeError("the piece of rank {0} does not fit a result of shape {1}",
                     rank, formatShape(shape));
  bool sums = placement.kind == MoeHoldsPartial && grid.getExpertRun(rank) > 0;
  DType kept = whole.getDType();
  return slice.forEachRun({0, count}, [&](int64_t done, Range run) {
    (sums ? addElements : convertElements)(
        dtype, piece.data() + done * bytes, kept,
        whole.getData() + run.first * (getBitWidth(kept) / 8), run.count);
    return Error::success();
  });
}

Expected<Tensor> Assembly::finish() && {
  if (whole.getDType() == dtype)
    return std::move(whole);
  Tensor rounded(hostDevice, dtype, whole.getShape());
  if (Error error = allocateAll(&rounded))
    return error;
  convertElements(whole.getDType(), whole.getData(), dtype, rounded.getData(),
                  product_of(whole.getShape()));
  return rounded;
}
