// Result types and verifiers of the ops that differentiation leaves.

#include "Shapes.h"

using namespace mlir;
using namespace moe;

static SmallVector<int64_t> getOuterShape(Value lhs, Value rhs, Value counts) {
  SmallVector<int64_t> shape;
  if (counts)
    shape.push_back(NamedSize("groups", counts, 0).size);
  shape.append({NamedSize("lhs", lhs, 1).size, NamedSize("rhs", rhs, 1).size});
  return shape;
}

void OuterProductOp::build(OpBuilder &builder, OperationState &state,
                           Type element, Value lhs, Value rhs, Value counts) {
  build(builder, state,
        RankedTensorType::get(getOuterShape(lhs, rhs, counts), element), lhs,
        rhs, counts, /*sources=*/nullptr, /*onto=*/nullptr);
}

LogicalResult OuterProductOp::verify() {
  SmallVector<int64_t> shape = getOuterShape(getLhs(), getRhs(), getCounts());
  if (getCounts() && shape.front() > MoEDialect::maxExperts)
    return emitOpError("expects at most ")
           << MoEDialect::maxExperts << " experts, but 'groups' has "
           << shape.front();
  for (auto [name, value] : {std::pair<StringRef, Value>("result", getResult()),
                             {"onto", getOnto()}})
    if (value &&
        cast<ShapedType>(value.getType()).getShape() != ArrayRef(shape))
      return emitOpError("expects '")
             << name << "' to have the sizes [" << shape << "], but got "
             << value.getType();
  if (getSources() && !getCounts())
    return emitOpError("has 'gather' but no 'groups'");
  auto getRows = [&](Side side) {
    return gathers(side) ? NamedSize("gather", getSources(), 0)
                         : NamedSize(stringifyEnum(side), getFactor(side), 0);
  };
  if (failed(expectRange(getLoc(), "k",
                         Builder(*this).getI64IntegerAttr(getK()), INT32_MAX)))
    return failure();
  return expectSame(*this, "rows", getRows(Side::Lhs), getRows(Side::Rhs));
}

LogicalResult RouteDotOp::inferReturnTypes(MLIRContext *context,
                                           std::optional<Location> loc,
                                           Adaptor adaptor,
                                           SmallVectorImpl<Type> &types) {
  RankedTensorType slots = expectRank(loc, "slots", adaptor.getSlots(), 2);
  if (!slots)
    return failure();
  types.assign({slots.clone(Float32Type::get(context))});
  return success();
}

LogicalResult RouteDotOp::verify() {
  if (failed(expectSame(*this, "tokens", {"x", getX(), 0},
                        {"slots", getSlots(), 0})))
    return failure();
  return expectSame(*this, "columns", {"x", getX(), 1}, {"rows", getRows(), 1});
}

LogicalResult JoinOp::inferReturnTypes(MLIRContext *,
                                       std::optional<Location> loc,
                                       Adaptor adaptor,
                                       SmallVectorImpl<Type> &types) {
  RankedTensorType first = expectRank(loc, "first", adaptor.getFirst(), 2);
  if (!first)
    return failure();
  int64_t width = first.getDimSize(1);
  if (width < 1 || width > INT32_MAX)
    return emitOptionalError(
        loc, "expects a static width below 2^31, but 'first' is ", first);
  types.assign({first.clone({first.getDimSize(0), 2 * width})});
  return success();
}
