// A vocabulary for building `linalg.generic` ops.

#ifndef MOE_LIB_TRANSFORMS_GENERICS_H
#define MOE_LIB_TRANSFORMS_GENERICS_H

#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace moe {

/// A tensor that a generic reads, and the loop that indexes each dimension.
struct GenericInput {
  /// Indexed by the leading loops, so [T] is broadcast along the rows of [T,
  /// N].
  GenericInput(mlir::Value tensor);
  GenericInput(mlir::Value tensor, llvm::ArrayRef<unsigned> loops)
      : tensor(tensor), loops(loops) {}

  mlir::Value tensor;
  llvm::SmallVector<unsigned> loops;
};

/// Callbacks run with this same builder, positioned in the region they fill.
class GenericBuilder : public mlir::ImplicitLocOpBuilder {
public:
  using Value = mlir::Value;
  using Values = llvm::SmallVector<Value>;
  using Sizes = llvm::ArrayRef<mlir::OpFoldResult>;
  using Inputs = llvm::ArrayRef<GenericInput>;
  /// Computes an element from one element of each input.
  using Body = llvm::function_ref<Value(mlir::ValueRange)>;

  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  /// A tensor with one parallel loop for each of `sizes`.
  Value map(Sizes sizes, mlir::Type element, Inputs inputs, Body body);
  /// As `map`, with one more loop, along which `body`'s values are combined
  /// with the constant `initial`. Some input must be indexed by that loop.
  Value reduce(Sizes sizes, mlir::arith::AtomicRMWKind combiner,
               mlir::TypedAttr initial, Inputs inputs, Body body);
  Value filled(Sizes sizes, mlir::TypedAttr element);
  mlir::OpFoldResult size(Value tensor, unsigned dimension);
  llvm::SmallVector<mlir::OpFoldResult> sizes(Value tensor);

  Value constant(mlir::TypedAttr value);
  Value f32(float value) { return constant(getF32FloatAttr(value)); }
  Value i32(int32_t value) { return constant(getI32IntegerAttr(value)); }
  Value index(int64_t value) { return constant(getIndexAttr(value)); }
  /// A generic's position along a loop. Not for use inside `when` or `loop`.
  Value position(unsigned loop);
  /// Converts between float types, or between integer and index types.
  Value convert(Value value, mlir::Type type);
  Value toF32(Value value) { return convert(value, getF32Type()); }
  Value toI32(Value value) { return convert(value, getI32Type()); }
  Value toIndex(Value value) { return convert(value, getIndexType()); }
  /// The same for each element of a tensor.
  Value convertAll(Value tensor, mlir::Type element);
  /// Reads an element. The indices may have any integer type.
  Value at(Value tensor, mlir::ValueRange indices);

  // Each takes floats, or signed integers. NaN compares as false.
  Value add(Value lhs, Value rhs);
  Value subtract(Value lhs, Value rhs);
  Value multiply(Value lhs, Value rhs);
  Value divide(Value lhs, Value rhs);
  Value equal(Value lhs, Value rhs);
  Value less(Value lhs, Value rhs);

  Value both(Value lhs, Value rhs);
  Value select(Value condition, Value ifTrue, Value ifFalse);
  /// Whether an i32 id, slot or source is not the empty one, -1.
  Value isPresent(Value index) { return less(i32(-1), index); }
  Value isNonzero(Value integer);
  /// As `select`, but evaluates `then` only if the condition holds.
  Value when(Value condition, llvm::function_ref<Value()> then,
             Value otherwise);
  Values whenAll(Value condition, llvm::function_ref<Values()> then,
                 mlir::ValueRange otherwise);
  /// Carries values through `body` for each index in [0, count).
  Values loop(Value count, mlir::ValueRange initial,
              llvm::function_ref<Values(Value, mlir::ValueRange)> body);

private:
  Value generic(Value init, unsigned reductions, Inputs inputs, Body body);
};

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_GENERICS_H
