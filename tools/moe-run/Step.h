// Functions that run one after another, and the tensors that they share. A
// layer that is not being trained is a step of one function.

#ifndef MOE_TOOLS_RUN_STEP_H
#define MOE_TOOLS_RUN_STEP_H

#include "Tensor.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace moe {

inline bool isDynamic(const MoeTensorInfo &tensor) {
  return tensor.ndim > 0 && tensor.shape[0] == MOE_DYNAMIC;
}

inline bool isSavedName(llvm::StringRef name) {
  return name.starts_with("saved.");
}

inline mlir::func::FuncOp getFunction(mlir::BlockArgument argument) {
  return llvm::cast<mlir::func::FuncOp>(argument.getOwner()->getParentOp());
}

/// The `x` of `grad.x`.
inline std::optional<llvm::StringRef> getPrimalName(llvm::StringRef name) {
  return name.consume_front("grad.") ? std::optional(name) : std::nullopt;
}

struct Step {
  /// A tensor that the step is given.
  struct Argument : MoeTensorInfo {
    /// What it is in each function that takes it.
    llvm::SmallVector<mlir::BlockArgument> values;
  };

  struct Result : MoeTensorInfo {
    /// The number of the function that gives it.
    size_t function;
    /// Whether it is there only for a later function.
    bool isSaved = false;
    /// For a gradient that accumulates in place, its argument.
    std::optional<size_t> accumulator;
  };

  /// One of the step's arguments, or of its results.
  struct Input {
    bool isSaved;
    size_t number;
  };

  struct Function {
    const MoeFunctionInfo &getInfo() const { return *moeFunctionGetInfo(code); }
    llvm::StringRef getName() const { return getInfo().name; }

    /// Its share of a list with an item for each result of the step.
    template <typename Item>
    llvm::ArrayRef<Item> pickResults(llvm::ArrayRef<Item> results) const {
      return results.slice(firstResult, getInfo().numResults);
    }
    /// Its arguments, from those and the results of the step.
    std::vector<DLTensor> pickInputs(llvm::ArrayRef<DLTensor> arguments,
                                     llvm::ArrayRef<DLTensor> results) const;

    const MoeFunction *code;
    size_t firstResult;
    std::vector<Input> inputs;
  };

  /// Binds the tensors of `functions`, which were compiled from `source`.
  static llvm::Expected<Step>
  link(llvm::ArrayRef<const MoeFunction *> functions, mlir::ModuleOp source);

  bool hasSeveralFunctions() const { return functions.size() > 1; }

  /// The results of the first `count` functions, not yet allocated. Only the
  /// types and shapes of those functions' `arguments` are read.
  llvm::Expected<Tensors> planResults(llvm::ArrayRef<Tensor> arguments,
                                      DLDevice device, size_t count = SIZE_MAX,
                                      int64_t receiveRows = 0) const;

  std::vector<Function> functions;
  /// Both are in the order of the functions.
  std::vector<Argument> arguments;
  std::vector<Result> results;
};

/// The number of the first of `tensors` with this name.
template <typename Tensors>
std::optional<size_t> findByName(const Tensors &tensors, llvm::StringRef name) {
  for (auto [number, tensor] : llvm::enumerate(tensors))
    if (name == tensor.name)
      return number;
  return std::nullopt;
}

/// The functions that `name` stands for: itself alone, or else the step that
/// was derived from a function of that name. If it is empty, the only step.
llvm::Expected<std::vector<const MoeFunction *>>
selectFunctions(const MoeModule *module, llvm::StringRef name);

} // namespace moe

#endif // MOE_TOOLS_RUN_STEP_H
