// The steps that make and grow matmul stages.

#ifndef MOE_LIB_TRANSFORMS_MATMULSTAGES_H
#define MOE_LIB_TRANSFORMS_MATMULSTAGES_H

#include "moe/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe {

/// A matmul stage's operands, to be changed and built again.
struct StageOperands {
  StageOperands() = default;
  explicit StageOperands(MatmulStageOp op);

  /// Returns the position of `input` among `ins`, adding it if it is new.
  unsigned addInput(mlir::Value input, mlir::AffineMap map);

  /// Builds the stage. `epilogue` gets the sums and the inputs' elements.
  MatmulStageOp
  build(mlir::OpBuilder &builder, mlir::Location loc,
        mlir::TypeRange resultTypes,
        llvm::function_ref<llvm::SmallVector<mlir::Value>(mlir::ValueRange sums,
                                                          mlir::ValueRange ins)>
            epilogue) const;
  /// Builds the stage with the epilogue of `original`.
  MatmulStageOp copy(mlir::OpBuilder &builder, MatmulStageOp original,
                     mlir::TypeRange resultTypes) const;

  mlir::Value lhs, secondLhs, counts, sources;
  llvm::SmallVector<mlir::Value> weights, ins;
  llvm::SmallVector<mlir::AffineMap> maps;
  Layout layout = Layout::OutIn;
  int64_t k = 1;
  bool interleaved = false, zeroDeadRows = false;
};

/// The map from a stage's axes to `axes`.
mlir::AffineMap getStageMap(mlir::MLIRContext *context,
                            llvm::ArrayRef<unsigned> axes);

/// Copies the ops of `block` into an epilogue, and returns what it yields.
llvm::SmallVector<mlir::Value> inlineBody(mlir::OpBuilder &builder,
                                          mlir::Block &block,
                                          mlir::ValueRange arguments);

/// The gather that makes `rows`, if each row that `counts` makes live has a
/// source.
GatherOp getOwnGather(mlir::Value rows, mlir::Value counts);

/// Whether `op` gathers ones, and so lists the weight of each row's route.
bool isWeightOfEachRow(GatherOp op);

/// Checks the saved indices by which a backward function looks elements up.
void guardLookups(mlir::func::FuncOp function);

/// Adds patterns that make one stage of each product, with the gather, casts
/// and transposes that lead to it.
void populateProductPatterns(mlir::RewritePatternSet &patterns);

/// The same for outer products, which also take in a sum or a cast after them.
void populateOuterProductPatterns(mlir::RewritePatternSet &patterns);

/// Adds a pattern that makes one stage of the sum of two like products.
void populateProductSumPatterns(mlir::RewritePatternSet &patterns);

/// Adds a pattern that makes one slice of a chain of views of some columns.
void populateDirectSlicePatterns(mlir::RewritePatternSet &patterns);

/// Adds that, and patterns that move slices of a product's columns to its
/// weights.
void populateColumnSlicePatterns(mlir::RewritePatternSet &patterns);

/// Moves each elementwise op that it can into the epilogue of a product.
void fuseEpilogues(mlir::Operation *root);

/// Adds patterns that fold joins, sums of rows and the zeroing of dead rows
/// into stages. No epilogue may grow after them.
void populateStageResultPatterns(mlir::RewritePatternSet &patterns);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_MATMULSTAGES_H
