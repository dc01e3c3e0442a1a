// Inspects a matmul stage's operands, epilogue and readers.

#include "Stage.h"
#include "../../RowStage.h"
#include "../Groups.h"
#include "moe/Transforms/Lanes.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

/// Of 16-bit elements, in 16 bytes.
static constexpr int64_t chunkElements = 8;

Type BoxedMatrix::getElementType() const {
  return getElementTypeOrSelf(view.root);
}

int BoxedMatrix::countBoxes() const {
  return countParts() * int(sizeOf(getElementType())) / 2;
}

int hopper::countBoxes(ArrayRef<BoxedMatrix> matrices) {
  int boxes = 0;
  for (const BoxedMatrix &matrix : matrices)
    boxes += matrix.countBoxes();
  return boxes;
}

static bool hasAlignedRows(const StridedView &view, int64_t columnStride = 1) {
  auto isAligned = [&](int64_t elements) {
    return elements * sizeOf(getElementTypeOrSelf(view.root)) % 16 == 0;
  };
  return view.strides.back() == columnStride && isAligned(view.offset) &&
         llvm::all_of(ArrayRef(view.strides).drop_back(), isAligned);
}

/// Whether the host knows the address of `root`, which a constant's is not.
static bool isInMemory(Value root) {
  return !root.getDefiningOp() || isStage(root.getDefiningOp());
}

static bool areInMemory(ArrayRef<Value> tensors) {
  return llvm::all_of(llvm::map_range(tensors, getViewRoot), isInMemory);
}

static std::string findObstacle(MatmulStageOp op, const MatmulPlan &plan,
                                ArrayRef<Value> allLhs) {
  if (op.getBatchInvariant())
    return "a selection reads it, so it keeps one order of summation";
  if (!plan.usesTensorCores)
    return llvm::formatv("wgmma needs rows and weights of one 16-bit type, but "
                         "they are {0} and {1}",
                         plan.lhs, plan.weight);
  if (plan.experts > mostGroups)
    return llvm::formatv("it has {0} experts, and the limit is {1}",
                         plan.experts, mostGroups);
  if (plan.depth % chunkElements || !llvm::all_of(allLhs, [](Value lhs) {
        return hasAlignedRows(*resolveView(lhs));
      }))
    return llvm::formatv("its rows of {0} elements are not whole, aligned runs "
                         "of 16 bytes",
                         plan.depth);
  if (op.getSecondLhs() && !areInMemory(allLhs))
    return "it adds a product of constant rows";
  for (Value weights : op.getWeights().take_front(plan.interleaved ? 1 : 2)) {
    StridedView view = *resolveView(weights);
    if (!isInMemory(view.root))
      return "its weights are constants";
    if (!hasAlignedRows(view, plan.interleaved ? 2 : 1))
      return llvm::formatv("the rows of its weights {0} are not dense, or do "
                           "not start at multiples of 16 bytes",
                           weights.getType());
  }
  return "";
}

static int estimateWork(Operation *op) {
  if (op->hasTrait<OpTrait::IsTerminator>() ||
      op->hasTrait<OpTrait::ConstantLike>())
    return 0;
  if (isa<math::ExpOp, arith::DivFOp>(op))
    return 4;
  return isa<math::MathDialect>(op->getDialect()) ? 20 : 1;
}

Stage::Stage(MatmulStageOp op) : MatmulPlan(op), op(op), allLhs{op.getLhs()} {
  if (op.getSecondLhs())
    allLhs.push_back(op.getSecondLhs());
  obstacle = findObstacle(op, *this, allLhs);
  copiesRows = op.getSources() || !areInMemory(allLhs);
  op.getBody()->walk([&](Operation *inner) {
    epilogueWork += estimateWork(inner);
    looksUp |= inner->getNumRegions() != 0;
  });
  findResults();
  constexpr int mostWork = 160, mostResultBoxes = 6;
  finishesInRegisters =
      !looksUp && epilogueWork <= mostWork && width % getLanes() == 0 &&
      countBoxes(boxedResults) <= mostResultBoxes &&
      llvm::all_of(boxedResults, [](const BoxedMatrix &matrix) {
        return hasAlignedRows(matrix.view);
      });
  if (finishesInRegisters)
    findInputs();
}

void Stage::findResults() {
  using Output = MatmulStageOp::Output;
  for (const Output &output : op.getOutputs()) {
    unsigned first = output.firstValue, count = output.countValues();
    StridedView view = *resolveView(output.tensor);
    if (output.kind == Output::RowSums)
      sumsRows = true;
    else if (output.kind == Output::Pair && op.getInterleaved())
      boxedResults.push_back({view, {first, first + 1}});
    else
      for (unsigned half = 0; half < count; ++half, view.offset += width)
        boxedResults.push_back({view, {first + half}});
  }
}

/// Adds input `number` to `matrices`, if boxes can bring it.
static void addBoxedInput(SmallVectorImpl<BoxedMatrix> &matrices, Value input,
                          unsigned number) {
  // Each takes 16 of a thread's registers.
  constexpr int mostBoxes = 4;
  Type element = getElementTypeOrSelf(input);
  if (getSplatValue(input) ||
      !isa<BFloat16Type, Float16Type, Float32Type>(element))
    return;
  StridedView view = *resolveView(input);
  int64_t parts = view.strides.back() == 2 ? 2 : 1, part = view.offset % parts;
  view.offset -= part;
  if (!isInMemory(view.root) || !hasAlignedRows(view, parts))
    return;
  auto *matrix = llvm::find_if(matrices, [&](const BoxedMatrix &other) {
    return other.view.root == view.root && other.view.offset == view.offset &&
           other.view.strides == view.strides && !other.values[part];
  });
  if (matrix == matrices.end()) {
    BoxedMatrix added{view};
    added.values.resize(parts);
    if (countBoxes(matrices) + added.countBoxes() > mostBoxes)
      return;
    matrix = &matrices.emplace_back(added);
  }
  matrix->values[part] = number;
}

void Stage::findInputs() {
  // Each stays in registers through the whole product.
  constexpr size_t mostRowInputs = 2;
  AffineMap byElement = AffineMap::getMultiDimMapWithTargets(
      MatmulStageOp::NumAxes, {MatmulStageOp::Row, MatmulStageOp::Column},
      op.getContext());
  for (auto [number, input, map] :
       llvm::enumerate(op.getIns(), op.getIndexingMapsArray())) {
    if (map == byElement)
      addBoxedInput(boxedInputs, input, number);
    else if (!map.isFunctionOfDim(MatmulStageOp::Column) &&
             rowInputs.size() < mostRowInputs)
      rowInputs.push_back(number);
  }
}

/// Whether `second` reads no result of `first` but its `lhs`.
static bool readsOnlyLhs(MatmulStageOp second, MatmulStageOp first) {
  int reads = 0;
  second->walk([&](Operation *inner) {
    for (Value operand : inner->getOperands())
      reads += getViewRoot(operand).getDefiningOp() == first;
  });
  return reads == 1;
}

std::optional<Stage> Stage::getChainable() const {
  auto second = dyn_cast_or_null<MatmulStageOp>(getNextStage(op));
  if (!second || second.getLhs().getDefiningOp() != op ||
      !second.getLhs().hasOneUse() || !readsOnlyLhs(second, op) ||
      second.getSources() || second.getSecondLhs() ||
      second.getCounts() != op.getCounts() || !finishesInRegisters ||
      width % 64 != 0 || !boxedInputs.empty())
    return std::nullopt;
  Stage next(second);
  if (!next.obstacle.empty() || next.depth != width ||
      !next.boxedInputs.empty())
    return std::nullopt;
  return next;
}

/// Whether `user` reads, in a body over (token, column), that column of a row
/// that `slots` gives for that token.
static bool readsOwnRoute(Operation *user, Value slots) {
  auto read = dyn_cast<tensor::ExtractOp>(user);
  if (!read || !isLoopIndex(read.getIndices()[1], 1))
    return false;
  auto row = read.getIndices()[0].getDefiningOp<arith::IndexCastOp>();
  auto slot = row ? row.getIn().getDefiningOp<tensor::ExtractOp>() : nullptr;
  return slot && slot.getTensor() == slots &&
         isLoopIndex(slot.getIndices()[0], 0);
}

RowStageOp Stage::getSummable() const {
  RouteOp route = getOwnRoute(op);
  auto next = dyn_cast_or_null<RowStageOp>(getNextStage(op));
  if (!route || route.getByChoice() || !next || !finishesInRegisters ||
      !op.hasPlainResult() || !boxedInputs.empty() ||
      width % chunkElements != 0 || getIndependentWidth(next) != width ||
      !canEmitColumnsTogether(next) ||
      !haveSameRows(next.getResult(0), route.getSlots()))
    return nullptr;
  bool isCombine = llvm::all_of(op->getUsers(), [&](Operation *user) {
    return next->isAncestor(user) && readsOwnRoute(user, route.getSlots());
  });
  return isCombine ? next : nullptr;
}

/// Such as "bf16x2,bf16,sums".
static std::string describeResults(MatmulStageOp op) {
  using Output = MatmulStageOp::Output;
  auto describe = [&](const Output &output) -> std::string {
    if (output.kind == Output::RowSums)
      return "sums";
    StringRef pairing = op.getInterleaved() ? "x2i" : "x2";
    return llvm::formatv("{0}{1}", output.tensor.getType().getElementType(),
                         output.kind == Output::Pair ? pairing : "");
  };
  return llvm::join(llvm::map_to_vector(op.getOutputs(), describe), ",");
}

std::string Stage::describe() const {
  std::string text = llvm::formatv(
      "{0}*{1}->{2} {3} experts={4} depth={5} width={6} products={7}", lhs,
      weight, describeResults(op), stringifyEnum(layout), experts, depth, width,
      products);
  if (op.getSecondLhs())
    text += " plus";
  if (!obstacle.empty())
    return text + " general";
  auto add = [&](bool holds, const Twine &word) {
    if (holds)
      text += (" " + word).str();
  };
  add(interleaved, "interleaved");
  add(copiesRows, "copied");
  add(!finishesInRegisters, "staged");
  add(!boxedInputs.empty(), "fetches=" + Twine(countBoxes(boxedInputs)));
  add(getSummable(), "combined");
  if (std::optional<Stage> next = getChainable())
    add(true, "then (" + next->describe() + ")");
  return text;
}
