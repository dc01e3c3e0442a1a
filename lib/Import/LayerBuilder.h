// The vocabulary in which a layer is emitted: arguments, dense products and
// elementwise formulas. Every value gets a name, which is kept as its location.

#ifndef MOE_LIB_IMPORT_LAYERBUILDER_H
#define MOE_LIB_IMPORT_LAYERBUILDER_H

#include "Weights.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe::importer {

class LayerBuilder : public mlir::OpBuilder {
public:
  using Value = mlir::Value;
  using Formula = llvm::function_ref<Value(llvm::ArrayRef<Value>)>;

  /// Starts a function with no arguments in `module`.
  explicit LayerBuilder(mlir::ModuleOp module);
  void addResult(llvm::StringRef name, Value value);
  void finish();

  mlir::Location named(const llvm::Twine &name);
  mlir::Type getElementType(DType dtype);
  Value addArgument(const llvm::Twine &name, const Weight &weight);

  /// Gives `rows` times the transpose of `matrix`, in f32.
  Value project(const llvm::Twine &name, Value rows, Value matrix);

  /// Gives `width` columns of `rows`, `stride` apart from column `first`.
  Value sliceColumns(const llvm::Twine &name, Value rows, int64_t first,
                     int64_t width, int64_t stride);

  /// Applies `formula` in f32 and rounds once to `element`. The result has the
  /// first operand's shape; another may be a vector, or a single column.
  Value elementwise(const llvm::Twine &name, llvm::ArrayRef<Value> operands,
                    mlir::Type element, Formula formula);

  /// Scalars, for formulas.
  Value constant(double value);
  template <typename Op, typename... Values>
  Value apply(Values... operands) {
    return Op::create(*this, getUnknownLoc(), operands...);
  }

private:
  Value countRows(Value rows);
  mlir::DictionaryAttr bindTo(llvm::StringRef tensor);

  mlir::func::FuncOp function;
  llvm::SmallVector<mlir::Attribute> argumentAttrs, resultAttrs;
  llvm::SmallVector<Value> results;
};

} // namespace moe::importer

#endif // MOE_LIB_IMPORT_LAYERBUILDER_H
