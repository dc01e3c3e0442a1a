// Finds the ops that belong on the experts' ranks, and the weights of each
// rank.

#include "Partition.h"

#include "moe/Dialect/Names.h"
#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Operands.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

static InFlightDiagnostic refuse(Location loc) {
  return emitError(loc, "cannot put the experts on several ranks: ");
}

static LogicalResult checkObstacles(const Dimension &dimension,
                                    StringRef what) {
  if (dimension.getObstacles().empty())
    return success();
  Dimension::Obstacle first = dimension.getObstacles().front();
  return refuse(first.op->getLoc()) << first.describe(what);
}

/// Whether each route has the same number of rows of the tensor to itself.
static bool followsRoutes(Axis axis, RouteOp route) {
  std::optional<Extent> rows = getRows(axis.tensor);
  std::optional<Extent> routes = getRows(route.getSources());
  return axis.number == 0 && axis.blocks == 1 && rows && routes &&
         rows->argument == routes->argument &&
         rows->times % std::max<int64_t>(routes->times, 1) == 0;
}

static LogicalResult checkRows(const Section &section, func::FuncOp function) {
  for (Axis axis : section.rows.getAxes())
    if (auto argument = dyn_cast<BlockArgument>(axis.tensor))
      return refuse(argument.getLoc())
             << "the argument '"
             << getArgumentName(function, argument.getArgNumber())
             << "' has a row for each dispatched row";
  if (failed(checkObstacles(section.rows, "the dispatched rows")))
    return failure();
  for (Axis axis : section.rows.getAxes())
    if (!followsRoutes(axis, section.route))
      return refuse(axis.tensor.getLoc())
             << "the dispatched rows are not the rows of "
             << axis.tensor.getType();
  return success();
}

static bool usesOnlyRoute(Operation *op, RouteOp route) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case([&](GatherOp op) {
        return op.getSources() == route.getSources() &&
               int64_t(op.getK()) == route.getIds().getType().getDimSize(1);
      })
      .Case([&](CombineOp op) { return op.getSlots() == route.getSlots(); })
      .Case([&](ExpertMatmulOp op) {
        return op.getCounts() == route.getCounts();
      })
      .Default(true);
}

static LogicalResult checkOp(Operation *op, const Section &section,
                             const DenseSet<Value> &shardValues) {
  RouteOp route = section.route;
  if (!usesOnlyRoute(op, route))
    return refuse(op->getLoc())
           << "'" << op->getName() << "' does not follow the experts' route";
  if (isa<GatherOp, CombineOp>(op)) {
    if (section.rows.contains(op->getOperand(0)) == isa<CombineOp>(op) &&
        section.rows.contains(op->getResult(0)) == isa<GatherOp>(op))
      return success();
    return refuse(op->getLoc()) << "dispatched rows are routed again";
  }
  for (Value input : getInputs(op))
    if (isa<TensorType>(input.getType()) && shardValues.contains(input) &&
        !section.rows.contains(input) &&
        !(isa<ExpertMatmulOp>(op) && input == route.getCounts()))
      return refuse(op->getLoc())
             << "'" << op->getName() << "' reads a " << input.getType()
             << " that depends on the tokens, but was not dispatched";
  return success();
}

FailureOr<Sections> moe::findSections(func::FuncOp function) {
  llvm::MapVector<Operation *, Dimension> rowsOfRoutes;
  WalkResult walk = function.walk([&](ExpertMatmulOp op) -> WalkResult {
    auto route = op.getCounts().getDefiningOp<RouteOp>();
    if (op->getParentOp() != function)
      return refuse(op.getLoc())
             << "they are inside '" << op->getParentOp()->getName() << "'";
    if (!route)
      return refuse(op.getLoc())
             << "their counts do not come from a moe.dispatch";
    rowsOfRoutes[route].add({op.getRows()});
    return success();
  });
  if (walk.wasInterrupted())
    return failure();

  DenseSet<Value> shardValues = findShardValues(function);
  Sections sections;
  for (auto &[route, rows] : rowsOfRoutes) {
    Section &section = sections.emplace_back(
        Section{cast<RouteOp>(route), std::move(rows), {}});
    auto isRows = [&](Value value) { return section.rows.contains(value); };
    if (failed(checkRows(section, function)))
      return failure();
    for (Operation &op : function.front()) {
      if (llvm::none_of(op.getResults(), isRows) &&
          (isa<tensor::DimOp>(op) || llvm::none_of(getInputs(&op), isRows)))
        continue;
      if (failed(checkOp(&op, section, shardValues)))
        return failure();
      section.ops.insert(&op);
    }
  }
  return sections;
}

bool moe::isInSection(Operation *op, ArrayRef<Section> sections) {
  return llvm::any_of(sections, [&](const Section &section) {
    return section.ops.contains(op);
  });
}

LogicalResult moe::spreadExperts(func::FuncOp function,
                                 ArrayRef<Section> sections, int64_t ranks) {
  Dimension experts;
  for (const Section &section : sections) {
    RouteOp route = section.route;
    if (route.getExperts() % ranks != 0)
      return emitError(route.getLoc(), "cannot spread ")
             << route.getExperts() << " experts evenly over " << ranks
             << " ranks";
    for (Operation *op : section.ops)
      if (auto product = dyn_cast<ExpertMatmulOp>(op))
        experts.add({product.getWeights()});
  }
  if (failed(checkObstacles(experts, "the experts")))
    return failure();
  for (Axis axis : experts.getAxes()) {
    auto argument = dyn_cast<BlockArgument>(axis.tensor);
    if (axis.getSize() / axis.blocks % ranks != 0 ||
        (argument && axis.blocks != 1))
      return refuse(axis.tensor.getLoc())
             << "no axis of " << axis.tensor.getType()
             << " runs through the experts once";
    if (!argument)
      continue;
    PlacementAttr old = getArgumentPlacement(function, argument.getArgNumber());
    bool isCutTwice = old.getTensorAxis() == axis.number;
    if (isCutTwice && old.getBlocks() % ranks != 0)
      return refuse(argument.getLoc())
             << "their slices interleave in " << argument.getType();
    function.setArgAttr(
        argument.getArgNumber(), MoEDialect::placementAttrName,
        PlacementAttr::get(function.getContext(), old.getKind(), axis.number,
                           old.getTensorAxis(),
                           old.getBlocks() / (isCutTwice ? ranks : 1)));
  }
  experts.cut(ranks);
  return success();
}
