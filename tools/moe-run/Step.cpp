// Finds the functions of a step, and binds their tensors by name.

#include "Step.h"
#include "../moe-compile/ProgramOptions.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/ADT/StringExtras.h"

using namespace llvm;
using namespace moe;

static ArrayRef<const MoeFunction *> getFunctions(const MoeModule *module) {
  const MoeModuleInfo &info = *moeModuleGetInfo(module);
  return {info.functions, info.numFunctions};
}

static std::vector<const MoeFunction *> addFollowers(const MoeModule *module,
                                                     const MoeFunction *first) {
  std::vector<const MoeFunction *> step = {first};
  // A function comes after the one that it follows.
  for (const MoeFunction *function : getFunctions(module))
    if (is_contained(step, moeFunctionGetInfo(function)->follows))
      step.push_back(function);
  return step;
}

/// `f` if `f_forward` starts a step, and otherwise the function's own name.
static StringRef getStepName(const MoeModule *module,
                             const MoeFunction *first) {
  StringRef name = moeFunctionGetInfo(first)->name;
  if (addFollowers(module, first).size() > 1)
    name.consume_back("_forward");
  return name;
}

Expected<std::vector<const MoeFunction *>>
moe::selectFunctions(const MoeModule *module, StringRef name) {
  SmallVector<const MoeFunction *> firsts;
  for (const MoeFunction *function : getFunctions(module)) {
    const MoeFunctionInfo &info = *moeFunctionGetInfo(function);
    if (name == info.name)
      return std::vector{function};
    if (!info.follows &&
        (name.empty() || name == getStepName(module, function)))
      firsts.push_back(function);
  }
  if (firsts.size() == 1)
    return addFollowers(module, firsts.front());

  if (firsts.empty()) { // The runtime's refusal lists the names.
    const MoeFunction *none;
    return toError(moeModuleFindFunction(module, name.str().c_str(), &none));
  }
  SmallVector<StringRef> names;
  for (const MoeFunction *first : firsts)
    names.push_back(getStepName(module, first));
  return makeError("the module has several functions, so name one of '{0}' "
                   "with --function",
                   join(names, "', '"));
}

static bool haveSameType(const MoeTensorInfo &a, const MoeTensorInfo &b) {
  return toDType(a.dtype) == toDType(b.dtype) &&
         ArrayRef(a.shape, a.ndim) == ArrayRef(b.shape, b.ndim);
}

/// Binds the arguments of `function`, which follows those that `step` has.
static Error bindInputs(Step &step, Step::Function &function,
                        mlir::func::FuncOp source) {
  size_t earlier = step.arguments.size();
  for (mlir::BlockArgument value : source.getArguments()) {
    const MoeTensorInfo &info =
        function.getInfo().arguments[value.getArgNumber()];
    const MoeTensorInfo *shared = &info;
    if (auto saved = findByName(step.results, info.name);
        saved && isSavedName(info.name)) {
      shared = &step.results[*saved];
      function.inputs.push_back({/*isSaved=*/true, *saved});
    } else if (auto given = findByName(
                   ArrayRef(step.arguments).take_front(earlier), info.name)) {
      shared = &step.arguments[*given];
      step.arguments[*given].values.push_back(value);
      function.inputs.push_back({/*isSaved=*/false, *given});
    } else {
      function.inputs.push_back({/*isSaved=*/false, step.arguments.size()});
      step.arguments.push_back({info, {value}});
    }
    if (!haveSameType(info, *shared))
      return makeError("'{0}' takes '{1}' with another type than it has in an "
                       "earlier function",
                       function.getName(), info.name);
  }
  return Error::success();
}

/// The argument of the same name, if gradient `result` may take its place.
static std::optional<size_t> findAccumulator(const Step &step, size_t result) {
  StringRef name = step.results[result].name;
  const Step::Function &function =
      step.functions[step.results[result].function];
  for (auto [number, input] : enumerate(function.inputs))
    if (getPrimalName(name) && !input.isSaved &&
        step.arguments[input.number].name == name &&
        step.arguments[input.number].values.size() == 1 &&
        moeFunctionCanOverwrite(function.code, result - function.firstResult,
                                number))
      return input.number;
  return std::nullopt;
}

Expected<Step> Step::link(ArrayRef<const MoeFunction *> functions,
                          mlir::ModuleOp source) {
  Step step;
  for (auto [number, code] : enumerate(functions)) {
    Function function{code, step.results.size()};
    const MoeFunctionInfo &info = function.getInfo();
    auto op = source.lookupSymbol<mlir::func::FuncOp>(info.name);
    if (!op || op.getNumArguments() != info.numArguments)
      return makeError("the module's source does not match its function '{0}'",
                       info.name);
    if (Error error = bindInputs(step, function, op))
      return error;
    // A file could not hold the saved tensors of many ranks.
    bool keepsSaved =
        number + 1 < functions.size() || readGrid(source).hasSeveralRanks();
    for (const MoeTensorInfo &result : ArrayRef(info.results, info.numResults))
      step.results.push_back(
          {result, number, keepsSaved && isSavedName(result.name)});
    step.functions.push_back(std::move(function));
  }
  for (auto [number, result] : enumerate(step.results))
    result.accumulator = findAccumulator(step, number);
  return step;
}

std::vector<DLTensor>
Step::Function::pickInputs(ArrayRef<DLTensor> arguments,
                           ArrayRef<DLTensor> results) const {
  std::vector<DLTensor> picked;
  for (Input input : inputs)
    picked.push_back((input.isSaved ? results : arguments)[input.number]);
  return picked;
}

Expected<Tensors> Step::planResults(ArrayRef<Tensor> arguments, DLDevice device,
                                    size_t count, int64_t receiveRows) const {
  Tensors planned;
  // The views of the earlier ones have to stay valid.
  planned.reserve(results.size());
  for (const Function &function : ArrayRef(functions).take_front(count)) {
    std::vector<DLTensor> inputs =
        function.pickInputs(getViews(arguments), getViews(planned));
    MoeCall call{.arguments = inputs.data(),
                 .numArguments = inputs.size(),
                 .receiveRows = receiveRows};
    for (auto [number, info] :
         enumerate(function.pickResults<Result>(results))) {
      Shape shape(info.ndim);
      if (Error error = toError(moeFunctionGetResultShape(
              function.code, &call, number, shape.data())))
        return error;
      planned.emplace_back(device, toDType(info.dtype), shape);
    }
  }
  return planned;
}
