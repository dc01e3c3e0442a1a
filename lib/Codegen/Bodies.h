// Emits the scalar bodies of stages for several neighbouring elements at once.

#ifndef MOE_LIB_CODEGEN_BODIES_H
#define MOE_LIB_CODEGEN_BODIES_H

#include "Kernel.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace moe {

/// A place in an op's loops, and the `lanes` - 1 after it along `laneLoop`.
struct Position {
  Vals indices;
  unsigned laneLoop = 0;
  int lanes = 1;

  /// The elements of `tensor` that `map` selects here: a scalar if they are the
  /// same in every lane.
  Val load(const TensorRef &tensor, mlir::AffineMap map) const;
  Vals apply(mlir::AffineMap map) const;
};

/// Emits `body` and returns what it yields, with all of the position's lanes.
Vals emitBody(Kernel &kernel, mlir::Block &body, llvm::ArrayRef<Val> arguments,
              const Position &position);

/// Emits a copy of an elementwise `op` on operands with any number of lanes.
Vals emitElementwise(KernelBuilder &kb, mlir::Operation *op,
                     llvm::ArrayRef<Val> operands);

/// Where a matmul stage's sums belong.
struct OutputPlace {
  Val row, column, expert;
};

/// `place` on a stage's five axes, with `lanes` columns.
Position getEpiloguePosition(Kernel &kernel, MatmulStageOp op,
                             const OutputPlace &place, int lanes);

/// Emits a stage's epilogue on one value for each product, whose lanes are
/// neighbouring columns, and returns what it yields.
Vals emitEpilogue(Kernel &kernel, MatmulStageOp op, llvm::ArrayRef<Val> sums,
                  const OutputPlace &place);

/// Writes what the epilogue has yielded to each result but those of row sums.
void storeElements(Kernel &kernel, MatmulStageOp op,
                   llvm::ArrayRef<Val> yielded, const OutputPlace &place);

/// The address of the row of `lhs` that a stage's row reads.
Ptr getLhsRow(Kernel &kernel, MatmulStageOp op, Val row);

/// The address of the row of one operand that a term of the sums reads.
Ptr getFactorRow(Kernel &kernel, OuterProductOp op, Side side, Val row);

} // namespace moe

#endif // MOE_LIB_CODEGEN_BODIES_H
