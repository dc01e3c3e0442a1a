// The options with which moe-compile and moe-run turn a layer into the program
// that each rank runs.

#ifndef MOE_TOOLS_COMPILE_PROGRAMOPTIONS_H
#define MOE_TOOLS_COMPILE_PROGRAMOPTIONS_H

#include "GradientOptions.h"
#include "Grid.h"

namespace moe {

class ProgramOptions {
public:
  explicit ProgramOptions(llvm::cl::OptionCategory &category);

  llvm::Error validate() const;
  bool differentiates() const { return gradients.isRequested(); }

  /// Partitions, differentiates `function` and sets the pipeline, as far as
  /// each is requested.
  llvm::Error apply(mlir::ModuleOp module, llvm::StringRef function) const;
  /// Fails if the options ask for a change to a compiled module.
  llvm::Error checkCompiled(llvm::StringRef path, const Grid &grid) const;

private:
  using Count = llvm::cl::opt<int64_t>;

  /// The options may repeat the grid that a layer has already.
  llvm::Error checkGrid(const Grid &grid) const;
  llvm::Error partition(mlir::ModuleOp module) const;
  llvm::Error setPipeline(mlir::ModuleOp module) const;

  Count expert, tensor;
  llvm::cl::opt<bool> sequence;
  Count fixedTokens, chunks, groups, streams;
  GradientOptions gradients;
};

/// The text of the same program for one rank, which `apply` leaves in a module
/// that it partitions. Otherwise it is empty.
llvm::StringRef getOriginalText(mlir::ModuleOp module);

Grid readGrid(mlir::ModuleOp module);

/// The error for an option that only compiling can follow.
llvm::Error refuseForCompiled(llvm::StringRef path, llvm::StringRef option);

} // namespace moe

#endif // MOE_TOOLS_COMPILE_PROGRAMOPTIONS_H
