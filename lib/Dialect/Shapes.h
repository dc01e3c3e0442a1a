// Checks and shape rules that several ops share.

#ifndef MOE_LIB_DIALECT_SHAPES_H
#define MOE_LIB_DIALECT_SHAPES_H

#include "moe/Dialect/MoEOps.h"

namespace moe {

/// Result types are inferred before the verifier has seen the operands, so
/// inference checks the rank that it relies on. Returns null after an error.
inline mlir::RankedTensorType expectRank(std::optional<mlir::Location> loc,
                                         llvm::StringRef name,
                                         mlir::Value value, int64_t rank) {
  auto type = llvm::dyn_cast<mlir::RankedTensorType>(value.getType());
  if (type && type.getRank() == rank)
    return type;
  (void)mlir::emitOptionalError(loc, "expects '", name, "' to be a ", rank,
                                "-D tensor, but got ", value.getType());
  return nullptr;
}

inline mlir::LogicalResult expectRange(std::optional<mlir::Location> loc,
                                       llvm::StringRef name,
                                       mlir::IntegerAttr value, int64_t most) {
  if (!value)
    return mlir::emitOptionalError(loc, "requires attribute '", name, "'");
  if (value.getValue().slt(1) || value.getValue().sgt(most))
    return mlir::emitOptionalError(loc, "expects '", name, "' from 1 to ", most,
                                   ", but got ",
                                   value.getValue().getSExtValue());
  return mlir::success();
}

/// As `expectRank`, for a matrix with a column for each expert.
inline mlir::RankedTensorType expectLogits(std::optional<mlir::Location> loc,
                                           mlir::Value logits) {
  mlir::RankedTensorType type = expectRank(loc, "logits", logits, 2);
  if (!type ||
      (type.getDimSize(1) >= 1 && type.getDimSize(1) <= MoEDialect::maxExperts))
    return type;
  (void)mlir::emitOptionalError(
      loc, "expects a static number of experts from 1 to ",
      MoEDialect::maxExperts, ", but 'logits' is ", type);
  return nullptr;
}

/// One size of a named operand.
struct NamedSize {
  NamedSize(llvm::StringRef name, mlir::Value value, unsigned axis)
      : name(name),
        size(llvm::cast<mlir::ShapedType>(value.getType()).getDimSize(axis)) {}
  llvm::StringRef name;
  int64_t size;
};

/// Dynamic sizes pass; they are compared when the function is called.
inline mlir::LogicalResult expectSame(mlir::Operation *op, llvm::StringRef what,
                                      NamedSize a, NamedSize b) {
  if (a.size == b.size || mlir::ShapedType::isDynamic(a.size) ||
      mlir::ShapedType::isDynamic(b.size))
    return mlir::success();
  return op->emitOpError("expects the same number of ")
         << what << ", but '" << a.name << "' has " << a.size << " and '"
         << b.name << "' has " << b.size;
}

/// Checks that optional `weights` hold one value for each of `routes` [T, k].
inline mlir::LogicalResult expectRouteWeights(mlir::Operation *op,
                                              llvm::StringRef name,
                                              mlir::Value routes,
                                              mlir::Value weights) {
  return mlir::success(!weights ||
                       (succeeded(expectSame(op, "tokens", {name, routes, 0},
                                             {"weights", weights, 0})) &&
                        succeeded(expectSame(op, "choices", {name, routes, 1},
                                             {"weights", weights, 1}))));
}

/// T·k for ids [T, k]. Slots are i32, which bounds it.
inline mlir::FailureOr<int64_t> countRoutes(std::optional<mlir::Location> loc,
                                            mlir::RankedTensorType ids) {
  if (!ids.hasStaticShape())
    return mlir::ShapedType::kDynamic;
  int64_t routes;
  if (llvm::MulOverflow(ids.getDimSize(0), ids.getDimSize(1), routes) ||
      routes > INT32_MAX)
    return mlir::emitOptionalError(
        loc, "expects fewer than 2^31 routes, but 'ids' is ", ids);
  return routes;
}

inline mlir::RankedTensorType getIndicesType(mlir::MLIRContext *context,
                                             llvm::ArrayRef<int64_t> shape) {
  return mlir::RankedTensorType::get(shape,
                                     mlir::IntegerType::get(context, 32));
}

} // namespace moe

#endif // MOE_LIB_DIALECT_SHAPES_H
