// Judges a target by the reference, replaying the target's selections.
//
// Two right programs can choose different experts at a near-tie, and then their
// outputs have nothing in common. So the reference takes the target's ids, and
// the ids are judged on their own, by the reference's keys. The same goes for
// the routes that an expert keeps, and for the pass at which Sinkhorn stops.

#include "Compare.h"
#include "Run.h"

#include "moe/Dialect/Names.h"

#include "mlir/IR/Builders.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;

namespace {
/// An op whose last result is a decision, taken by comparing floats.
struct Selection {
  Operation *op;
  Value getDecision() const { return op->getResults().back(); }
  Value getKeys() const {
    return isa<SinkhornOp>(op) ? op->getResult(0) : op->getOperand(0);
  }
};
} // namespace

/// Those inside a loop or a branch have no one value, and are not replayed.
static SmallVector<Selection> getSelections(func::FuncOp function) {
  SmallVector<Selection> selections;
  for (Operation &op : function.front())
    if (isa<KeepBestOp, SinkhornOp, TopKOp>(op))
      selections.push_back({&op});
  return selections;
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
  for (Selection selection : getSelections(program->function)) {
    // One more pass changes the shifts too, and soon shows in some ids.
    if (withKeys && isa<SinkhornOp>(selection.op))
      continue;
    if (withKeys)
      results.push_back(selection.getKeys());
    results.push_back(selection.getDecision());
  }
  if (results.empty())
    return OwningOpRef<ModuleOp>();
  setResults(program->function, results);
  return std::move(program->module);
}

/// The results that `replaySelections` adds for each selection.
enum Evidence : unsigned { OwnDecision, OwnKeys, Context, EvidenceCount };

/// Has the function follow the target's `decisions`, which become arguments.
/// The context of a drop is its counts, and Sinkhorn's the replayed shifts.
static void replaySelections(func::FuncOp function,
                             ArrayRef<DLTensor> decisions) {
  SmallVector<Value> extras;
  for (auto [selection, given] :
       llvm::zip_equal(getSelections(function), decisions)) {
    Value decision = selection.getDecision(), context = decision;
    decision.replaceAllUsesWith(
        function.front().addArgument(decision.getType(), decision.getLoc()));
    if (auto keep = dyn_cast<KeepBestOp>(selection.op))
      context = keep.getCounts();
    if (auto own = dyn_cast<SinkhornOp>(selection.op)) {
      auto replayed = cast<SinkhornOp>(OpBuilder(own).clone(*own));
      replayed.setMaxPasses(getIds(given).front());
      replayed.setTolerance(APFloat(0.0f));
      context = replayed.getShifts();
      own.getShifts().replaceAllUsesWith(context);
    }
    extras.append({decision, selection.getKeys(), context});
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

/// The most rows that a tensor of a dynamic type has.
static int64_t countTokens(TypeRange types, ArrayRef<DLTensor> tensors) {
  int64_t tokens = 0;
  for (auto [type, tensor] : llvm::zip_equal(types, tensors))
    if (!cast<ShapedType>(type).hasStaticShape())
      tokens = std::max(tokens, getShape(tensor).front());
  return tokens;
}

static SmallVector<Comparison> planResults(func::FuncOp function,
                                           int64_t tokens) {
  SmallVector<Comparison> plan;
  for (auto [i, value] : llvm::enumerate(getReturn(function)->getOperands()))
    plan.push_back({getResultName(function, i), getTolerance(value, tokens)});
  return plan;
}

static SmallVector<Comparison> planSelections(func::FuncOp function,
                                              int64_t tokens) {
  SmallVector<Comparison> plan;
  for (Selection selection : getSelections(function))
    plan.push_back({"selection " + std::to_string(plan.size()),
                    getTolerance(selection.getKeys(), tokens)});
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
  int64_t tokens = countTokens(program->function.getResultTypes(), expected);
  std::vector<Verdict> verdicts;
  for (auto [ours, theirs, plan] : llvm::zip_equal(
           actual, expected, planResults(program->function, tokens)))
    addLine(verdicts.emplace_back(Verdict{true, ""}), plan,
            compareResult(ours, theirs, plan.tolerance));
  return verdicts;
}

/// The program trusts a decision, so its range is judged before it runs.
static std::optional<Verdict> findStray(Selection selection,
                                        const DLTensor &decision) {
  StringRef what = "mark";
  int64_t least = 0, bound = 2;
  if (auto topK = dyn_cast<TopKOp>(selection.op))
    std::tie(what, least, bound) =
        std::tuple("id", -1, topK.getKeys().getType().getDimSize(1));
  if (auto sinkhorn = dyn_cast<SinkhornOp>(selection.op))
    std::tie(what, least, bound) =
        std::tuple("pass", 1, sinkhorn.getMaxPasses() + 1);
  for (int32_t value : getIds(decision))
    if (value < least || value >= bound)
      return Verdict{false, llvm::formatv("{0} {1} is outside [{2}, {3})", what,
                                          value, least, bound)};
  return std::nullopt;
}

/// Takes a target's decision, the reference's `Evidence` and a tolerance.
using Judge =
    std::function<Verdict(const DLTensor &, ArrayRef<DLTensor>, double)>;

static Judge getJudge(Selection selection) {
  if (auto sinkhorn = dyn_cast<SinkhornOp>(selection.op))
    return
        [stop = sinkhorn.getTolerance().convertToFloat()](
            const DLTensor &passes, ArrayRef<DLTensor> own, double tolerance) {
          return comparePasses({getIds(passes).front(), own[Context]},
                               {getIds(own[OwnDecision]).front(), own[OwnKeys]},
                               stop, tolerance);
        };
  if (isa<KeepBestOp>(selection.op))
    return [](const DLTensor &kept, ArrayRef<DLTensor> own, double tolerance) {
      return compareKept(kept, own[OwnDecision], own[OwnKeys], own[Context],
                         tolerance);
    };
  return [](const DLTensor &ids, ArrayRef<DLTensor> own, double tolerance) {
    return compareSelection(ids, own[OwnDecision], own[OwnKeys], tolerance);
  };
}

llvm::Expected<Verdict> moe::checkAgainstReference(
    ModuleOp module, StringRef function, ArrayRef<DLTensor> arguments,
    ArrayRef<DLTensor> results, ArrayRef<DLTensor> selections) {
  llvm::Expected<Program> program = extractProgram(module, function);
  if (!program)
    return program.takeError();
  func::FuncOp entry = program->function;
  SmallVector<Selection> ops = getSelections(entry);
  auto idTypes = llvm::map_to_vector(ops, [](Selection selection) {
    return selection.getDecision().getType();
  });
  if (llvm::Error error = llvm::joinErrors(
          expectTypes("argument", arguments, entry.getArgumentTypes()),
          llvm::joinErrors(
              expectTypes("result", results, entry.getResultTypes()),
              expectTypes("selection", selections, idTypes))))
    return error;

  int64_t tokens = countTokens(entry.getArgumentTypes(), arguments);
  SmallVector<Comparison> resultPlan = planResults(entry, tokens);
  SmallVector<Comparison> selectionPlan = planSelections(entry, tokens);
  Verdict verdict{true, ""};
  for (auto [op, ids, plan] : llvm::zip_equal(ops, selections, selectionPlan))
    if (std::optional<Verdict> stray = findStray(op, ids))
      addLine(verdict, plan, *stray);
  if (!verdict.passed)
    return verdict;

  // Running consumes the ops.
  SmallVector<Judge> judges = llvm::map_to_vector(ops, getJudge);
  replaySelections(entry, selections);
  SmallVector<DLTensor> inputs(arguments);
  llvm::append_range(inputs, selections);
  llvm::Expected<std::vector<HostTensor>> outputs =
      run(std::move(*program), inputs);
  if (!outputs)
    return outputs.takeError();

  ArrayRef<HostTensor> extras = ArrayRef(*outputs).drop_front(results.size());
  for (auto [i, ids, plan] : llvm::enumerate(selections, selectionPlan)) {
    SmallVector<DLTensor> own = llvm::map_to_vector(
        extras.slice(i * EvidenceCount, EvidenceCount),
        [](const HostTensor &tensor) { return tensor.view(); });
    addLine(verdict, plan,
            getShape(ids) == getShape(own[OwnDecision])
                ? judges[i](ids, own, plan.tolerance)
                : compareResult(ids, own[OwnDecision], 0));
  }
  for (auto [i, result, plan] : llvm::enumerate(results, resultPlan))
    addLine(verdict, plan,
            compareResult(result, (*outputs)[i].view(), plan.tolerance));
  return verdict;
}
