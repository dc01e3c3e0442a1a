// The step to run: its compiled code, and the IR that it came from.

#ifndef MOE_TOOLS_RUN_LAYER_H
#define MOE_TOOLS_RUN_LAYER_H

#include "../moe-compile/ProgramOptions.h"
#include "Step.h"
#include "Team.h"
#include "moe/Driver/IRFile.h"

namespace moe {

/// Each may be empty.
struct LayerOptions {
  /// By default a module's own, or else the CPU.
  std::string target;
  std::string tuningPath;
  /// By default the only step.
  std::string function;
  const ProgramOptions *program = nullptr;
  /// It must have as many ranks as the layer, and outlive it.
  Team *team = &Team::getAlone();
  int gpu = team->getGpu();
};

class Layer {
public:
  /// Loads `contents` if they are a module, or compiles them.
  static llvm::Expected<Layer> open(llvm::MemoryBufferRef contents,
                                    const LayerOptions &options);

  /// The kind of device that `open` will use, as far as `target` or a module
  /// says.
  static llvm::Expected<DLDeviceType> findDeviceType(llvm::StringRef path,
                                                     llvm::StringRef target);

  /// Compiles `source`, which must outlive the result, into a step of those
  /// functions of this one that it has. It is for one rank.
  llvm::Expected<Layer> compileSibling(mlir::ModuleOp source,
                                       const CompileOptions &options) const;
  /// The same, if `source` has already been compiled to `bytes`.
  llvm::Expected<Layer> loadSibling(mlir::ModuleOp source,
                                    llvm::StringRef bytes) const;

  const MoeModule *getModule() const { return module.get(); }
  const Step &getStep() const { return step; }
  /// That of the step's first function.
  llvm::StringRef getName() const { return step.functions.front().getName(); }
  llvm::StringRef getTarget() const {
    return moeModuleGetInfo(getModule())->target;
  }
  DLDevice getDevice() const {
    DLDeviceType type = moeModuleGetInfo(getModule())->deviceType;
    return {type, type == kDLCUDA ? gpu : 0};
  }
  Grid getGrid() const { return {moeModuleGetInfo(getModule())->grid}; }
  Team &getTeam() const { return *team; }
  mlir::ModuleOp getSource() const { return source; }
  /// The same program for one rank, or null if it came partitioned.
  mlir::ModuleOp getOriginal() const { return *original; }
  CompileOptions getCompileOptions() const {
    return {getTarget().str(), tuning};
  }
  /// None if the layer came compiled.
  std::optional<double> getCompileMilliseconds() const {
    return compileMilliseconds;
  }

private:
  llvm::Error parse(llvm::MemoryBufferRef contents);
  llvm::Error parseOriginal();
  llvm::Error compile(const CompileOptions &options);
  llvm::Error load(llvm::StringRef bytes);
  llvm::Error openCompiled(llvm::MemoryBufferRef contents,
                           const LayerOptions &options);
  llvm::Error openIR(llvm::MemoryBufferRef contents,
                     const LayerOptions &options);
  llvm::Error select(llvm::ArrayRef<const MoeFunction *> functions);
  llvm::Error selectLike(const Layer &model);

  std::unique_ptr<IRFile> file;
  mlir::ModuleOp source;
  mlir::OwningOpRef<mlir::ModuleOp> original;
  Team *team = &Team::getAlone();
  int gpu = 0;
  std::unique_ptr<MoeModule, void (*)(MoeModule *)> module{nullptr,
                                                           moeModuleDestroy};
  Step step;
  Tuning tuning;
  std::optional<double> compileMilliseconds;
};

} // namespace moe

#endif // MOE_TOOLS_RUN_LAYER_H
