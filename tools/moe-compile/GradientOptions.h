// The options with which moe-compile and moe-run differentiate a layer.

#ifndef MOE_TOOLS_COMPILE_GRADIENTOPTIONS_H
#define MOE_TOOLS_COMPILE_GRADIENTOPTIONS_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/Error.h"

namespace moe {

class GradientOptions {
public:
  explicit GradientOptions(llvm::cl::OptionCategory &category);

  bool isRequested() const { return wrt.getNumOccurrences(); }
  llvm::Error validate() const;
  /// If that is requested, replaces `function` by the functions of its training
  /// step. An empty name leaves the choice to the pass.
  llvm::Error apply(mlir::ModuleOp module, llvm::StringRef function) const;

private:
  /// Tells `--grad` from `--grad=`, which an unset shell variable gives.
  struct NameParser : llvm::cl::parser<std::string> {
    using parser::parser;
    static bool parse(llvm::cl::Option &option, llvm::StringRef,
                      llvm::StringRef text, std::string &name);
  };
  using Names = llvm::cl::list<std::string, bool, NameParser>;

  Names wrt, of, accumulate;
  llvm::cl::opt<std::string, false, NameParser> recompute;
  llvm::cl::opt<bool> deferWeights;
};

} // namespace moe

#endif // MOE_TOOLS_COMPILE_GRADIENTOPTIONS_H
