// Chooses the hidden widths that tensor parallelism cuts.

#include "Partition.h"

#include "../Matchers.h"
#include "moe/Transforms/Operands.h"
#include "moe/Transforms/Selections.h"

using namespace mlir;
using namespace moe;

std::optional<Product> moe::matchProduct(Operation *op) {
  if (auto grouped = dyn_cast<ExpertMatmulOp>(op))
    return Product{grouped.getRows(), grouped.getWeights(),
                   grouped.getLayout()};
  std::optional<Contraction> dense = matchContraction(op);
  if (!dense)
    return std::nullopt;
  unsigned lhs = dense->reads(0, dense->row, dense->depth) ? 0 : 1;
  bool isOutIn = dense->reads(1 - lhs, dense->column, dense->depth);
  Value weights = op->getOperand(1 - lhs);
  auto type = dyn_cast<RankedTensorType>(weights.getType());
  if (!dense->reads(lhs, dense->row, dense->depth) ||
      !(isOutIn || dense->reads(1 - lhs, dense->depth, dense->column)) ||
      !type.hasStaticShape() || type.getNumElements() == 0)
    return std::nullopt;
  return Product{op->getOperand(lhs), weights,
                 isOutIn ? Layout::OutIn : Layout::InOut};
}

bool Widths::contains(Value tensor) const {
  return llvm::any_of(dimensions, [&](const Dimension &width) {
    return width.contains(tensor);
  });
}

bool Widths::touches(Operation *op) const {
  auto isCut = [&](Value tensor) { return contains(tensor); };
  return llvm::any_of(getInputs(op), isCut) ||
         llvm::any_of(op->getResults(), isCut);
}

bool Widths::isSummedBy(Operation *op) const {
  std::optional<Product> product = matchProduct(op);
  return product && contains(product->rows) && !contains(op->getResult(0));
}

/// What selections depend on, but for what makes the tokens that are routed.
static SetVector<Operation *> findRouters(func::FuncOp function) {
  SetVector<Value> tokens;
  for (auto gather : function.getOps<GatherOp>())
    tokens.insert(gather.getX());
  for (size_t i = 0; i < tokens.size(); ++i)
    if (Operation *op = tokens[i].getDefiningOp(); op && !isa<CombineOp>(op))
      tokens.insert_range(getInputs(op));
  SetVector<Operation *> routers = findSelectingOps(function);
  routers.remove_if([&](Operation *op) {
    return llvm::any_of(op->getResults(),
                        [&](Value result) { return tokens.contains(result); });
  });
  return routers;
}

namespace {
class Chooser {
public:
  Chooser(func::FuncOp function, ArrayRef<Section> sections)
      : function(function), sections(sections), routers(findRouters(function)),
        shardValues(findShardValues(function)) {}

  FailureOr<Widths> choose(int64_t slices, bool withDense);

private:
  struct Refusal {
    Location loc;
    std::string reason;
  };

  bool isCandidate(Operation *op) const;
  std::optional<Refusal> examine(const Dimension &width, Operation *op) const;
  std::optional<Refusal> tryWidth(Operation *op);

  func::FuncOp function;
  ArrayRef<Section> sections;
  SetVector<Operation *> routers;
  DenseSet<Value> shardValues;
  Widths widths;
};
} // namespace

static constexpr StringLiteral columns = "the hidden columns";

static Axis getDepth(Operation *product) {
  return {matchProduct(product)->rows, 1};
}

bool Chooser::isCandidate(Operation *op) const {
  std::optional<Product> product = matchProduct(op);
  return product && shardValues.contains(product->rows) &&
         !shardValues.contains(product->weights);
}

/// What speaks against cutting the depth of `op`, apart from its size.
std::optional<Chooser::Refusal> Chooser::examine(const Dimension &width,
                                                 Operation *op) const {
  for (Dimension::Obstacle obstacle : width.getObstacles())
    if (obstacle.hindrance != Hindrance::Reduces || !isCandidate(obstacle.op))
      return Refusal{obstacle.op->getLoc(), obstacle.describe(columns)};
  for (Axis axis : width.getAxes())
    if (widths.contains(axis.tensor) || axis.getSize() <= 0 ||
        routers.contains(axis.tensor.getDefiningOp()) ||
        (isa<BlockArgument>(axis.tensor) && shardValues.contains(axis.tensor)))
      return Refusal{op->getLoc(), "this product does not end an MLP"};
  return std::nullopt;
}

/// Adds the depth of `op` to the widths, or says why not.
std::optional<Chooser::Refusal> Chooser::tryWidth(Operation *op) {
  Dimension width;
  width.add(getDepth(op));
  if (std::optional<Refusal> refusal = examine(width, op))
    return refusal;
  widths.dimensions.push_back(std::move(width));
  for (const Section &section : sections)
    if (Operation *nonlinear = findNonlinearOp(section, widths)) {
      widths.dimensions.pop_back();
      return Refusal{nonlinear->getLoc(),
                     llvm::formatv("'{0}' is not linear in the sum over {1}",
                                   nonlinear->getName(), columns)};
    }
  return std::nullopt;
}

FailureOr<Widths> Chooser::choose(int64_t slices, bool withDense) {
  auto products = llvm::filter_to_vector(
      llvm::make_pointer_range(function.front()), [&](Operation *op) {
        return isCandidate(op) && (withDense || isInSection(op, sections));
      });
  // An adapter's rank is also a depth, but cutting it would share little work.
  llvm::sort(products, [](Operation *a, Operation *b) {
    int64_t first = getDepth(a).getSize(), second = getDepth(b).getSize();
    return first == second ? a->isBeforeInBlock(b) : first > second;
  });
  DenseMap<Operation *, Refusal> refusals;
  for (Operation *op : products) {
    if (std::optional<Refusal> refusal = tryWidth(op)) {
      refusals.insert({op, *refusal});
      continue;
    }
    for (Axis axis : widths.dimensions.back().getAxes())
      if (int64_t size = axis.getSize() / axis.blocks; size % slices != 0)
        return emitError(op->getLoc(), "cannot cut a width of ")
               << size << " evenly into " << slices << " slices";
  }
  for (const Section &section : sections) {
    if (llvm::any_of(section.ops,
                     [&](Operation *op) { return widths.isSummedBy(op); }))
      continue;
    auto last = llvm::find_if(llvm::reverse(section.ops), [&](Operation *op) {
      return refusals.contains(op);
    });
    Refusal refusal =
        last != section.ops.rend()
            ? refusals.at(*last)
            : Refusal{section.route->getLoc(), "no token reaches them"};
    return emitError(refusal.loc, "cannot cut the experts into slices: ")
           << refusal.reason;
  }
  return widths;
}

FailureOr<Widths> moe::chooseWidths(func::FuncOp function,
                                    ArrayRef<Section> sections, int64_t slices,
                                    bool withDense) {
  return Chooser(function, sections).choose(slices, withDense);
}
