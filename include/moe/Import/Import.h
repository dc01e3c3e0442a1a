// Turns one MoE block of a Hugging Face model into IR.

#ifndef MOE_IMPORT_IMPORT_H
#define MOE_IMPORT_IMPORT_H

#include "moe/Checkpoint/Checkpoint.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/Error.h"

namespace moe {

struct ImportOptions {
  int64_t layer = 0;
  /// Which of a model's stacks of layers, such as "decoder"; empty for its
  /// first.
  std::string stack;
  /// What the names of the block's tensors start with, if not to be searched.
  std::optional<std::string> prefix;
  /// F32, BF16 or F16, in place of the model's type.
  std::optional<DType> dtype;
  /// Adds a last result, `logits`: the router's, [tokens, experts] in f32.
  bool routerLogits = false;
  /// Computes just what the block's module does in transformers. That leaves
  /// out a shared expert which is beside the module. A module that returns a
  /// pair adds the result `second`, and `logits` is whatever its router reports
  /// under that name. `y` is named `rows` if the module returns it as a matrix.
  bool asModule = false;
  /// Refuses a block that has jitter or dropout in training.
  bool training = false;
};

/// Gives a module with one function from `x` to `y`, whose other arguments are
/// the block's weights. `folder` holds `config.json`, and the weights or none.
llvm::Expected<mlir::OwningOpRef<mlir::ModuleOp>>
importLayer(mlir::MLIRContext &context, llvm::StringRef folder,
            const ImportOptions &options);

/// The same, from the text of a `config.json` and a list of tensors. With no
/// tensors, the weights get the family's usual names.
llvm::Expected<mlir::OwningOpRef<mlir::ModuleOp>>
importLayer(mlir::MLIRContext &context, llvm::StringRef config,
            llvm::ArrayRef<TensorDescription> tensors,
            const ImportOptions &options);

/// Prints an imported module for people: values have names, and long lines are
/// broken.
void printLayer(mlir::ModuleOp module, llvm::raw_ostream &stream);

/// Prints each model type that can be imported, and any stack, one to a line.
void printModelTypes(llvm::raw_ostream &stream);

} // namespace moe

#endif // MOE_IMPORT_IMPORT_H
