// Judges a target by the reference, replaying the target's selections.
//
// Two right programs can choose different experts at a near-tie, and then their
// outputs have nothing in common. So the reference takes the target's ids, and
// the ids are judged on their own, by the reference's keys.

#include "Compare.h"
#include "Run.h"

#include "moe/Dialect/Names.h"

#include "mlir/IR/Builders.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;

/// Those inside a loop or a branch have no one value, and are not replayed.
static SmallVector<TopKOp> getSelections(func::FuncOp function) {
  return llvm::to_vector(function.getOps<TopKOp>());
}

static Operation *getReturn(func::FuncOp function) {
  return function.front().getTerminator();
}

static void setResults(func::FuncOp function, ValueRange results) {
  getReturn(function)->setOperands(results);
  function.removeResAttrsAttr();
  function.setType(Builder(function).getFunctionType(
      function.front().getArgumentTypes(), results));
}

llvm::Expected<OwningOpRef<ModuleOp>>
moe::buildProbe(ModuleOp module, StringRef function, bool withKeys) {
  llvm::Expected<Program> program = extractProgram(module, function);
  if (!program)
    return program.takeError();
  SmallVector<Value> results;
  for (TopKOp selection : getSelections(program->function)) {
    if (withKeys)
      results.push_back(selection.getKeys());
    results.push_back(selection);
  }
  if (results.empty())
    return OwningOpRef<ModuleOp>();
  setResults(program->function, results);
  return std::move(program->module);
}

/// Appends an argument that stands in for each selection's ids, and results
/// with its own ids and its keys.
static void replaySelections(func::FuncOp function) {
  SmallVector<Value> extras;
  for (TopKOp selection : getSelections(function)) {
    Value replayed =
        function.front().addArgument(selection.getType(), selection.getLoc());
    selection.replaceAllUsesWith(replayed);
    extras.append({selection, selection.getKeys()});
  }
  function.removeArgAttrsAttr();
  setResults(function, llvm::to_vector(llvm::concat<Value>(
                           getReturn(function)->getOperands(), extras)));
}

namespace {
/// One line of the summary.
struct Comparison {
  std::string name;
  double tolerance;
};
} // namespace

static SmallVector<Comparison> planResults(func::FuncOp function) {
  SmallVector<Comparison> plan;
  for (auto [i, value] : llvm::enumerate(getReturn(function)->getOperands()))
    plan.push_back({getResultName(function, i), getTolerance(value)});
  return plan;
}

static SmallVector<Comparison> planSelections(func::FuncOp function) {
  SmallVector<Comparison> plan;
  for (TopKOp selection : getSelections(function))
    plan.push_back({"selection " + std::to_string(plan.size()),
                    getTolerance(selection.getKeys())});
  return plan;
}

static void addLine(Verdict &whole, const Comparison &comparison,
                    const Verdict &part) {
  whole.passed &= part.passed;
  whole.summary += comparison.name + ": " + part.summary + "\n";
}

llvm::Expected<std::vector<Verdict>>
moe::compareRuns(ModuleOp module, StringRef function, ArrayRef<DLTensor> actual,
                 ArrayRef<DLTensor> expected) {
  llvm::Expected<Program> program = extractProgram(module, function);
  if (!program)
    return program.takeError();
  std::vector<Verdict> verdicts;
  for (auto [ours, theirs, plan] :
       llvm::zip_equal(actual, expected, planResults(program->function)))
    addLine(verdicts.emplace_back(Verdict{true, ""}), plan,
            compareResult(ours, theirs, plan.tolerance));
  return verdicts;
}

/// The program trusts a selection's ids, so these are judged before it runs.
static std::optional<Verdict> findStrayId(TopKOp selection,
                                          const DLTensor &ids) {
  int64_t width = selection.getKeys().getType().getDimSize(1);
  for (int32_t id : getIds(ids))
    if (id < -1 || id >= width)
      return Verdict{false,
                     llvm::formatv("id {0} is outside [-1, {1})", id, width)};
  return std::nullopt;
}

llvm::Expected<Verdict> moe::checkAgainstReference(
    ModuleOp module, StringRef function, ArrayRef<DLTensor> arguments,
    ArrayRef<DLTensor> results, ArrayRef<DLTensor> selections) {
  llvm::Expected<Program> program = extractProgram(module, function);
  if (!program)
    return program.takeError();
  func::FuncOp entry = program->function;
  SmallVector<TopKOp> ops = getSelections(entry);
  auto idTypes =
      llvm::map_to_vector(ops, [](TopKOp op) -> Type { return op.getType(); });
  if (llvm::Error error = llvm::joinErrors(
          expectTypes("argument", arguments, entry.getArgumentTypes()),
          llvm::joinErrors(
              expectTypes("result", results, entry.getResultTypes()),
              expectTypes("selection", selections, idTypes))))
    return error;

  SmallVector<Comparison> resultPlan = planResults(entry);
  SmallVector<Comparison> selectionPlan = planSelections(entry);
  Verdict verdict{true, ""};
  for (auto [op, ids, plan] : llvm::zip_equal(ops, selections, selectionPlan))
    if (std::optional<Verdict> stray = findStrayId(op, ids))
      addLine(verdict, plan, *stray);
  if (!verdict.passed)
    return verdict;

  replaySelections(entry);
  SmallVector<DLTensor> inputs(arguments);
  llvm::append_range(inputs, selections);
  llvm::Expected<std::vector<HostTensor>> outputs =
      run(std::move(*program), inputs);
  if (!outputs)
    return outputs.takeError();

  ArrayRef<HostTensor> extras = ArrayRef(*outputs).drop_front(results.size());
  for (auto [i, ids, plan] : llvm::enumerate(selections, selectionPlan)) {
    DLTensor own = extras[2 * i].view(), keys = extras[2 * i + 1].view();
    addLine(verdict, plan,
            getShape(ids) == getShape(own)
                ? compareSelection(ids, own, keys, plan.tolerance)
                : compareResult(ids, own, 0));
  }
  for (auto [i, result, plan] : llvm::enumerate(results, resultPlan))
    addLine(verdict, plan,
            compareResult(result, (*outputs)[i].view(), plan.tolerance));
  return verdict;
}
