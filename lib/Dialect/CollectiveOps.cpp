// The shapes of an exchange.

#include "Shapes.h"

using namespace mlir;
using namespace moe;

static LogicalResult checkFixedSize(std::optional<Location> loc,
                                    RankedTensorType rows, int64_t ranks) {
  if (rows.isDynamicDim(0) || rows.getDimSize(0) % ranks != 0)
    return emitOptionalError(loc,
                             "without 'counts' expects a static multiple of ",
                             ranks, " rows, but 'rows' is ", rows);
  return success();
}

LogicalResult AllToAllOp::inferReturnTypes(MLIRContext *,
                                           std::optional<Location> loc,
                                           Adaptor adaptor,
                                           SmallVectorImpl<Type> &types) {
  RankedTensorType rows = expectRank(loc, "rows", adaptor.getRows(), 2);
  if (!rows || failed(expectRange(loc, "ranks", adaptor.getRanksAttr(),
                                  MoEDialect::maxRanks)))
    return failure();
  int64_t ranks = adaptor.getRanks();
  if (adaptor.getSize() && !(adaptor.getBack() && adaptor.getCounts()))
    return emitOptionalError(loc,
                             "takes a 'size' only with 'back' and 'counts'");
  if (!adaptor.getCounts()) {
    types.assign({rows});
    return checkFixedSize(loc, rows, ranks);
  }
  RankedTensorType counts = expectRank(loc, "counts", adaptor.getCounts(), 1);
  if (!counts)
    return failure();
  if (counts.isDynamicDim(0))
    return emitOptionalError(
        loc, "expects a static number of experts, but 'counts' is ", counts);
  int64_t experts = counts.getDimSize(0);
  if (experts % ranks != 0)
    return emitOptionalError(loc, "cannot spread ", experts,
                             " experts evenly over ", ranks, " ranks");
  types.assign({ranks == 1
                    ? rows
                    : rows.clone({ShapedType::kDynamic, rows.getDimSize(1)}),
                adaptor.getBack() ? counts : counts.clone(experts / ranks)});
  return success();
}

bool AllToAllOp::sharesLayoutWith(AllToAllOp other) {
  return getCounts() == other.getCounts() && getRanks() == other.getRanks() &&
         getStride() == other.getStride() && getTokens() == other.getTokens() &&
         (getCounts() || getRows().getType().getDimSize(0) ==
                             other.getRows().getType().getDimSize(0));
}
