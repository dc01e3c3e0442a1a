// A product over a cut width leaves each slice a term of its sum. Such terms
// pass through linear ops, until ranks add them up. On the way, what all slices
// have is divided by their number before it is added, so that it counts once.

#include "Partition.h"

#include "../Generics.h"
#include "../Matchers.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;

using Terms = DenseSet<Value>;
using Addends = SmallVector<OpOperand *>;

/// If the body is linear in its `terms`, the other scalars that it adds to
/// them.
static std::optional<Addends> findAddends(linalg::GenericOp op,
                                          const Terms &terms) {
  SetVector<Value> captured;
  getUsedValuesDefinedAbove(op.getRegion(), captured);
  if (op.getNumResults() != 1 ||
      llvm::any_of(captured, [&](Value v) { return terms.contains(v); }))
    return std::nullopt;
  Terms scalars;
  for (OpOperand &operand : op->getOpOperands()) {
    bool isSum = op.isDpsInit(&operand) && op.getNumReductionLoops() > 0;
    if (isSum && !isZeros(operand.get()) && !terms.contains(operand.get()))
      return std::nullopt;
    if (isSum || terms.contains(operand.get()))
      scalars.insert(op.getMatchingBlockArgument(&operand));
  }
  auto isTerm = [&](Value value) { return scalars.contains(value); };
  Addends addends;
  for (Operation &inner : *op.getBody()) {
    size_t count = llvm::count_if(inner.getOperands(), isTerm);
    if (llvm::none_of(getInputs(&inner), isTerm) &&
        !isa<linalg::YieldOp>(inner))
      continue;
    if (isa<arith::AddFOp, arith::SubFOp, arith::SelectOp, linalg::YieldOp>(
            inner)) {
      for (OpOperand &operand : inner.getOpOperands())
        if (!isTerm(operand.get()) && isa<FloatType>(operand.get().getType()))
          addends.push_back(&operand);
    } else if (count != 1 ||
               !(isa<arith::MulFOp, arith::NegFOp, arith::ExtFOp,
                     arith::TruncFOp>(inner) ||
                 (isa<arith::DivFOp>(inner) && isTerm(inner.getOperand(0))))) {
      return std::nullopt;
    }
    scalars.insert_range(inner.getResults());
  }
  return addends;
}

static size_t countTerms(Operation *op, const Terms &terms) {
  return llvm::count_if(getInputs(op),
                        [&](Value input) { return terms.contains(input); });
}

/// Whether `op`, which reads terms, makes a term of its own result.
static bool passesTerms(Operation *op, const Terms &terms,
                        const Widths &widths) {
  if (widths.touches(op))
    return false;
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return isStageFloat(op->getResult(0)) && findAddends(generic, terms);
  return isViewOp(op) || isa<CombineOp, DetachOp, ExpertMatmulOp>(op);
}

/// Adds the terms that the section makes, up to an op that they cannot pass.
static Operation *followSection(const Section &section, const Widths &widths,
                                Terms &terms) {
  for (Operation *op : section.ops) {
    bool readsTerms =
        !isa<GatherOp>(op) && llvm::any_of(getInputs(op), [&](Value input) {
          return terms.contains(input) && section.rows.contains(input);
        });
    if (readsTerms && !passesTerms(op, terms, widths))
      return op;
    if (readsTerms || widths.isSummedBy(op))
      terms.insert(op->getResult(0));
  }
  return nullptr;
}

Operation *moe::findNonlinearOp(const Section &section, const Widths &widths) {
  Terms terms;
  return followSection(section, widths, terms);
}

namespace {
class Cutter {
public:
  Cutter(func::FuncOp function, const Widths &widths,
         ArrayRef<Section> sections, GridAttr grid)
      : function(function), widths(widths), sections(sections), grid(grid),
        slices(grid.getTensor()), b(function.getLoc(), function.getContext()) {}

  LogicalResult run();

private:
  void findTerms();
  SetVector<Operation *> delaySums();
  void addUpTerms();
  LogicalResult fanOut(OpOperand &use);
  LogicalResult fanOutInputs(Operation *op);
  LogicalResult fanOutWeights();
  Value divide(Value scalar);
  Value divideAll(Value tensor);
  void countOnce(Operation *op);
  void placeArguments();

  func::FuncOp function;
  const Widths &widths;
  ArrayRef<Section> sections;
  GridAttr grid;
  int64_t slices;
  GenericBuilder b;
  Terms terms;
  /// The ops whose results, or whose gradients, differ between the slices.
  SetVector<Operation *> sliced;
  DenseMap<Value, Value> fannedOut;
};
} // namespace

void Cutter::findTerms() {
  for (const Section &section : sections)
    followSection(section, widths, terms);
  for (Operation &op : function.front()) {
    bool isInside = isInSection(&op, sections);
    if (isInside || widths.touches(&op))
      sliced.insert(&op);
    if (widths.isSummedBy(&op) || (isInside && isa<CombineOp>(op)))
      terms.insert(op.getResult(0));
  }
}

/// Lets terms pass the ops after their MLPs, where that leaves fewer or
/// narrower ones to add up. Gives those ops.
SetVector<Operation *> Cutter::delaySums() {
  SmallVector<Operation *> linear;
  for (auto op : function.getOps<linalg::GenericOp>()) {
    bool ownsTerms = llvm::all_of(op->getOperands(), [&](Value operand) {
      return !terms.contains(operand) || llvm::all_equal(operand.getUsers());
    });
    if (!sliced.contains(op) && countTerms(op, terms) > 0 && ownsTerms &&
        passesTerms(op, terms, widths)) {
      linear.push_back(op);
      terms.insert(op.getResult(0));
    }
  }
  SetVector<Operation *> passed;
  for (Operation *op : llvm::reverse(linear)) {
    std::optional<Copy> copy = matchCopy(op->getResult(0));
    if (countTerms(op, terms) > 1 || (copy && !copy->isExact) ||
        llvm::any_of(op->getUsers(),
                     [&](Operation *user) { return passed.contains(user); }))
      passed.insert(op);
    else
      terms.erase(op->getResult(0));
  }
  return passed;
}

void Cutter::addUpTerms() {
  SetVector<Operation *> passed = delaySums();
  sliced.insert_range(passed);
  for (Operation *op : sliced) {
    Value term = op->getResult(0);
    if (!terms.contains(term) ||
        (isInSection(op, sections) && !isa<CombineOp>(op)) ||
        llvm::any_of(op->getUsers(),
                     [&](Operation *user) { return passed.contains(user); }))
      continue;
    b.setLoc(op->getLoc());
    b.setInsertionPointAfter(op);
    auto sum = AllReduceOp::create(b, term, slices);
    term.replaceAllUsesExcept(sum, sum);
  }
}

/// Each slice has only a term of the gradient that passes through `use`.
LogicalResult Cutter::fanOut(OpOperand &use) {
  Value tensor = use.get();
  if (!isa<RankedTensorType>(tensor.getType()) ||
      !isa<FloatType>(getElementTypeOrSelf(tensor)) || getSplatValue(tensor))
    return success();
  if (!isStageFloat(tensor))
    return emitError(tensor.getLoc(), "slices cannot share a ")
           << tensor.getType() << ", but only f32, bf16 and f16";
  Value &shared = fannedOut[tensor];
  if (!shared) {
    b.setLoc(tensor.getLoc());
    b.setInsertionPointAfterValue(tensor);
    shared = FanOutOp::create(b, tensor, slices);
  }
  use.set(shared);
  return success();
}

LogicalResult Cutter::fanOutInputs(Operation *op) {
  auto isShared = [&](Value value) {
    Operation *producer = value.getDefiningOp();
    return value.getParentBlock() == op->getBlock() &&
           !widths.contains(value) && !sliced.contains(producer);
  };
  WalkResult walk = op->walk([&](Operation *inner) -> WalkResult {
    for (OpOperand &use : inner->getOpOperands())
      if (isShared(use.get()) && failed(fanOut(use)))
        return failure();
    return success();
  });
  return failure(walk.wasInterrupted());
}

/// With sequence parallelism, each rank has other tokens for all its weights.
LogicalResult Cutter::fanOutWeights() {
  for (auto [number, argument] : llvm::enumerate(function.getArguments()))
    if (getArgumentPlacement(function, number).getKind() == Holding::Whole &&
        !widths.contains(argument))
      for (OpOperand *use :
           llvm::to_vector(llvm::make_pointer_range(argument.getUses())))
        if (failed(fanOut(*use)))
          return failure();
  return success();
}

Value Cutter::divide(Value scalar) {
  return b.divide(scalar,
                  b.constant(b.getFloatAttr(scalar.getType(), double(slices))));
}

Value Cutter::divideAll(Value tensor) {
  b.setInsertionPointAfterValue(tensor);
  return b.map(b.sizes(tensor), b.getF32Type(), {tensor},
               [&](ValueRange in) { return divide(b.toF32(in[0])); });
}

/// Divides what every slice would add to the term that `op` makes.
void Cutter::countOnce(Operation *op) {
  b.setLoc(op->getLoc());
  if (auto product = dyn_cast<ExpertMatmulOp>(op)) {
    if (Value bias = product.getBias())
      product.getBiasMutable().assign(divideAll(bias));
  } else if (auto combine = dyn_cast<CombineOp>(op)) {
    if (!terms.contains(combine.getRows())) {
      b.setInsertionPoint(op);
      Value ones = b.filled(b.sizes(combine.getSlots()), b.getF32FloatAttr(1));
      Value weights = combine.getWeights() ? combine.getWeights() : ones;
      combine.getWeightsMutable().assign(divideAll(weights));
    }
  } else if (auto generic = dyn_cast<linalg::GenericOp>(op);
             generic && !widths.isSummedBy(op)) {
    Addends addends = *findAddends(generic, terms);
    for (OpOperand *addend : addends) {
      b.setInsertionPoint(addend->getOwner());
      addend->set(divide(addend->get()));
    }
  }
}

void Cutter::placeArguments() {
  for (const Dimension &width : widths.dimensions)
    for (Axis axis : width.getAxes())
      if (auto argument = dyn_cast<BlockArgument>(axis.tensor))
        function.setArgAttr(
            argument.getArgNumber(), MoEDialect::placementAttrName,
            PlacementAttr::get(b.getContext(), Holding::Whole, std::nullopt,
                               axis.number, axis.blocks));
}

LogicalResult Cutter::run() {
  findTerms();
  if (grid.getSequence()) {
    // The exchanges add up the terms, and the gradients of the tokens.
    if (failed(fanOutWeights()))
      return failure();
  } else {
    addUpTerms();
    for (Operation *op : sliced)
      if (failed(fanOutInputs(op)))
        return failure();
  }
  for (Operation *op : sliced)
    if (terms.contains(op->getResult(0)))
      countOnce(op);
  placeArguments();
  for (const Dimension &width : widths.dimensions)
    width.cut(slices);
  return success();
}

LogicalResult moe::cutWidths(func::FuncOp function, const Widths &widths,
                             ArrayRef<Section> sections, GridAttr grid) {
  return Cutter(function, widths, sections, grid).run();
}
