// The function to run: its compiled code, and the IR that it came from.

#ifndef MOE_TOOLS_RUN_LAYER_H
#define MOE_TOOLS_RUN_LAYER_H

#include "../moe-compile/IRFile.h"
#include "Tensor.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe {

class Layer {
public:
  /// Loads the module at `path`, or compiles the IR there. An empty `target` is
  /// the module's own, or else the CPU. An empty `function` is the only one.
  static llvm::Expected<Layer> open(llvm::StringRef path,
                                    llvm::StringRef target,
                                    const std::string &function);

  /// Compiles the function of this name in `source` for this layer's target.
  /// `source` must outlive the result.
  llvm::Expected<Layer> compileSibling(mlir::ModuleOp source) const;

  const MoeModule *getModule() const { return module.get(); }
  const MoeFunction *getFunction() const { return function; }
  const MoeFunctionInfo &getInfo() const {
    return *moeFunctionGetInfo(function);
  }
  llvm::ArrayRef<MoeTensorInfo> getArguments() const {
    return {getInfo().arguments, getInfo().numArguments};
  }
  llvm::ArrayRef<MoeTensorInfo> getResults() const {
    return {getInfo().results, getInfo().numResults};
  }
  llvm::StringRef getTarget() const {
    return moeModuleGetInfo(getModule())->target;
  }
  DLDevice getDevice() const {
    return {moeModuleGetInfo(getModule())->deviceType, 0};
  }
  mlir::ModuleOp getSource() const { return source; }
  mlir::func::FuncOp getSourceFunction() const { return sourceFunction; }
  /// None if the layer came compiled.
  std::optional<double> getCompileMilliseconds() const {
    return compileMilliseconds;
  }

private:
  llvm::Error parse(llvm::MemoryBufferRef contents);
  llvm::Error compile(llvm::StringRef target);
  llvm::Error load(llvm::StringRef bytes);
  llvm::Error openCompiled(llvm::MemoryBufferRef contents,
                           llvm::StringRef target);
  llvm::Error openIR(llvm::MemoryBufferRef contents, llvm::StringRef target);
  llvm::Error selectFunction(const char *name);

  std::unique_ptr<IRFile> file;
  mlir::ModuleOp source;
  mlir::func::FuncOp sourceFunction;
  std::unique_ptr<MoeModule, void (*)(MoeModule *)> module{nullptr,
                                                           moeModuleDestroy};
  const MoeFunction *function = nullptr;
  std::optional<double> compileMilliseconds;
};

inline bool isDynamic(const MoeTensorInfo &tensor) {
  return tensor.ndim > 0 && tensor.shape[0] == MOE_DYNAMIC;
}

} // namespace moe

#endif // MOE_TOOLS_RUN_LAYER_H
