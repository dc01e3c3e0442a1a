// The function to run: its compiled code, and the IR that it came from.

#ifndef MOE_TOOLS_RUN_LAYER_H
#define MOE_TOOLS_RUN_LAYER_H

#include "../moe-compile/IRFile.h"
#include "Tensor.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace moe {

/// Each may be empty.
struct LayerOptions {
  /// By default a module's own, or else the CPU.
  std::string target;
  std::string tuningPath;
  /// By default the only one.
  std::string function;
};

class Layer {
public:
  /// Loads `contents` if they are a module, or compiles them.
  static llvm::Expected<Layer> open(llvm::MemoryBufferRef contents,
                                    const LayerOptions &options);

  /// Compiles the function of this name in `source`, which must outlive the
  /// result.
  llvm::Expected<Layer> compileSibling(mlir::ModuleOp source,
                                       const CompileOptions &options) const;
  /// The same, if `source` has already been compiled to `bytes`.
  llvm::Expected<Layer> loadSibling(mlir::ModuleOp source,
                                    llvm::StringRef bytes) const;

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
  CompileOptions getCompileOptions() const {
    return {getTarget().str(), tuning};
  }
  /// None if the layer came compiled.
  std::optional<double> getCompileMilliseconds() const {
    return compileMilliseconds;
  }

private:
  llvm::Error parse(llvm::MemoryBufferRef contents);
  llvm::Error compile(const CompileOptions &options);
  llvm::Error load(llvm::StringRef bytes);
  llvm::Error openCompiled(llvm::MemoryBufferRef contents,
                           const LayerOptions &options);
  llvm::Error openIR(llvm::MemoryBufferRef contents,
                     const LayerOptions &options);
  llvm::Error selectFunction(const char *name);

  std::unique_ptr<IRFile> file;
  mlir::ModuleOp source;
  mlir::func::FuncOp sourceFunction;
  std::unique_ptr<MoeModule, void (*)(MoeModule *)> module{nullptr,
                                                           moeModuleDestroy};
  const MoeFunction *function = nullptr;
  Tuning tuning;
  std::optional<double> compileMilliseconds;
};

inline bool isDynamic(const MoeTensorInfo &tensor) {
  return tensor.ndim > 0 && tensor.shape[0] == MOE_DYNAMIC;
}

} // namespace moe

#endif // MOE_TOOLS_RUN_LAYER_H
