// Records which dynamic sizes must agree, before fusion hides the reasons.

#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Passes.h"

#include "llvm/ADT/TypeSwitch.h"

namespace moe {
#define GEN_PASS_DEF_RECORDSIZESPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// Holds `argument` and `times` of both extents of each pair.
static constexpr StringLiteral equalSizesAttrName = "moe.equal_sizes";

SmallVector<ExtentPair> moe::getEqualExtents(func::FuncOp function) {
  SmallVector<ExtentPair> pairs;
  if (auto attr =
          function->getAttrOfType<DenseI64ArrayAttr>(equalSizesAttrName))
    for (ArrayRef<int64_t> v = attr; v.size() >= 4; v = v.drop_front(4))
      pairs.push_back({{v[0], v[1]}, {v[2], v[3]}});
  return pairs;
}

void moe::setEqualExtents(func::FuncOp function, ArrayRef<ExtentPair> pairs) {
  SmallVector<int64_t> values;
  for (auto [a, b] : pairs)
    values.append({a.argument, a.times, b.argument, b.times});
  if (values.empty())
    function->removeAttr(equalSizesAttrName);
  else
    function->setAttr(equalSizesAttrName,
                      Builder(function).getDenseI64ArrayAttr(values));
}

bool moe::haveSameRows(Value a, Value b) {
  if (!a || !b || a == b)
    return a && b;
  std::optional<Extent> first = getRows(a), second = getRows(b);
  auto function = a.getParentRegion()->getParentOfType<func::FuncOp>();
  if (!first || !second || !function)
    return false;
  SmallVector<ExtentPair> pairs = getEqualExtents(function);
  return first == second ||
         llvm::is_contained(pairs, ExtentPair(*first, *second)) ||
         llvm::is_contained(pairs, ExtentPair(*second, *first));
}

namespace {
class Recorder {
public:
  explicit Recorder(func::FuncOp function)
      : function(function), pairs(getEqualExtents(function)) {}

  LogicalResult run() {
    function.walk([&](Operation *op) { visit(op); });
    setEqualExtents(function, pairs);
    return failure(contradicted);
  }

private:
  void equate(Operation *op, std::optional<Extent> a, std::optional<Extent> b) {
    if (!a || !b || a == b || llvm::is_contained(pairs, ExtentPair(*a, *b)) ||
        llvm::is_contained(pairs, ExtentPair(*b, *a)))
      return;
    if (a->isStatic() && b->isStatic()) {
      op->emitOpError("needs two sizes to agree, but they are ")
          << a->times << " and " << b->times;
      contradicted = true;
    }
    pairs.push_back({*a, *b});
  }

  /// The first value is a tensor; the others may be absent or scalars.
  void sameRows(Operation *op, ArrayRef<Value> values) {
    for (Value value : values.drop_front())
      if (value && isa<TensorType>(value.getType()))
        equate(op, getRows(values.front()), getRows(value));
  }

  void sameLoopBounds(linalg::LinalgOp op) {
    SmallVector<std::optional<Extent>> bounds(op.getNumLoops());
    for (OpOperand &operand : op->getOpOperands()) {
      ArrayRef<int64_t> shape = op.getShape(&operand);
      for (auto [axis, expr] :
           llvm::enumerate(op.getMatchingIndexingMap(&operand).getResults())) {
        auto loop = dyn_cast<AffineDimExpr>(expr);
        if (!loop || (axis != 0 && ShapedType::isDynamic(shape[axis])))
          continue;
        std::optional<Extent> size =
            axis == 0 ? getRows(operand.get()) : Extent{.times = shape[axis]};
        std::optional<Extent> &bound = bounds[loop.getPosition()];
        equate(op, bound, size);
        if (!bound)
          bound = size;
      }
    }
  }

  void sameLayoutRows(AllToAllOp op) {
    Value sent = findSentRows(op);
    if (!op.getCounts() || op.getRanks() == 1 || !sent)
      return;
    if (op.getBack())
      equate(op, Extent{.argument = Extent::receiveBound},
             getRows(op.getRows()));
    auto first = *llvm::find_if(
        op->getBlock()->getOps<AllToAllOp>(), [&](AllToAllOp other) {
          return other.sharesLayoutWith(op) && findSentRows(other);
        });
    equate(op, getRows(findSentRows(first)), getRows(sent));
  }

  void visit(Operation *op) {
    TypeSwitch<Operation *>(op)
        .Case([&](GateOp gate) {
          sameRows(op, {gate.getLogits(), gate.getGivenIds(), gate.getMask(),
                        gate.getSampleNoise(), gate.getDropKeys()});
        })
        .Case([&](MaskOp mask) { sameRows(op, {mask.getX(), mask.getMask()}); })
        .Case([&](DispatchOp dispatch) {
          sameRows(op,
                   {dispatch.getX(), dispatch.getIds(), dispatch.getWeights()});
        })
        .Case([&](CombineOp combine) {
          sameRows(op, {combine.getSlots(), combine.getWeights()});
        })
        .Case([&](GatherOp gather) {
          sameRows(op, {gather.getX(), gather.getWeights()});
          if (std::optional<Extent> tokens = getRows(gather.getX()))
            equate(op, getRows(gather.getSources()),
                   Extent{tokens->argument,
                          tokens->times * int64_t(gather.getK())});
        })
        .Case(
            [&](RouteDotOp dot) { sameRows(op, {dot.getX(), dot.getSlots()}); })
        .Case([&](JoinOp join) {
          sameRows(op, {join.getFirst(), join.getSecond()});
        })
        .Case([&](OuterProductOp outer) {
          if (outer.getSources())
            sameRows(op, {outer.getSources(), outer.getSummedRows()});
          else
            sameRows(op, {outer.getLhs(), outer.getRhs()});
        })
        .Case([&](MatmulStageOp stage) {
          sameRows(op, {stage.getLhs(), stage.getSecondLhs()});
        })
        .Case([&](AllToAllOp exchange) { sameLayoutRows(exchange); })
        .Case([&](tensor::CastOp cast) {
          sameRows(op, {cast.getSource(), cast});
        })
        .Case([&](linalg::SoftmaxOp softmax) {
          sameRows(op, {softmax.getInput(), softmax.getOutput()});
        })
        .Case([&](linalg::LinalgOp linalg) { sameLoopBounds(linalg); })
        .Default([&](Operation *) {
          if (op->hasTrait<OpTrait::Elementwise>() && op->getNumResults() &&
              isa<TensorType>(op->getResultTypes().front()))
            for (Value operand : op->getOperands())
              sameRows(op, {op->getResult(0), operand});
        });
  }

  func::FuncOp function;
  SmallVector<ExtentPair> pairs;
  bool contradicted = false;
};

struct RecordSizesPass : moe::impl::RecordSizesPassBase<RecordSizesPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (failed(Recorder(function).run()))
        signalPassFailure();
  }
};
} // namespace
