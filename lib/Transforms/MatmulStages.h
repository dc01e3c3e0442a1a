// The steps that make and grow matmul stages.

#ifndef MOE_LIB_TRANSFORMS_MATMULSTAGES_H
#define MOE_LIB_TRANSFORMS_MATMULSTAGES_H

#include "moe/Transforms/Passes.h"

namespace moe {

/// A matmul stage's operands, to be changed and built again.
struct StageOperands {
  StageOperands() = default;
  explicit StageOperands(MatmulStageOp op);

  /// Returns the position of `input` among `ins`, adding it if it is new.
  unsigned addInput(mlir::Value input, mlir::AffineMap map);

  /// Builds the stage. `epilogue` gets the sums and the inputs' elements.
  MatmulStageOp build(mlir::OpBuilder &builder, mlir::Location loc,
                      mlir::Type resultType,
                      llvm::function_ref<mlir::Value(mlir::ValueRange sums,
                                                     mlir::ValueRange ins)>
                          epilogue) const;

  mlir::Value lhs, counts, sources;
  llvm::SmallVector<mlir::Value> weights, ins;
  llvm::SmallVector<mlir::AffineMap> maps;
  Layout layout = Layout::OutIn;
  int64_t k = 1;
};

/// The map from a stage's axes to `axes`.
mlir::AffineMap getStageMap(mlir::MLIRContext *context,
                            llvm::ArrayRef<unsigned> axes);

/// Copies the ops of `block` into an epilogue, and returns what it
/// yields.
mlir::Value inlineBody(mlir::OpBuilder &builder, mlir::Block &block,
                       mlir::ValueRange arguments);

/// Whether the body of `op` is only arithmetic on its arguments.
bool hasPlainBody(mlir::linalg::GenericOp op);

/// Makes each read of a dead row of a product see zero, as stages skip them.
void maskDeadRows(ExpertMatmulOp op);

/// Adds patterns that make one stage of each product, with the gather, casts
/// and transposes that lead to it.
void populateProductPatterns(mlir::RewritePatternSet &patterns);

/// Adds patterns that move slices of a product's columns to its weights.
void populateColumnSlicePatterns(mlir::RewritePatternSet &patterns);

/// Adds a pattern that makes an elementwise op the epilogue of its products.
void populateEpiloguePatterns(mlir::RewritePatternSet &patterns);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_MATMULSTAGES_H
