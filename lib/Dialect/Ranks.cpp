// Checks and reads the attributes that spread a program over ranks.

#include "moe/Dialect/Ranks.h"

using namespace mlir;
using namespace moe;

using Reporter = function_ref<InFlightDiagnostic()>;

static LogicalResult expectCount(Reporter report, StringRef name, int64_t count,
                                 int64_t most) {
  if (count < 1 || count > most)
    return report() << "expects '" << name << "' from 1 to " << most
                    << ", but got " << count;
  return success();
}

LogicalResult GridAttr::verify(Reporter report, int64_t expert, int64_t tensor,
                               bool) {
  constexpr int64_t most = MoEDialect::maxRanks;
  return success(
      succeeded(expectCount(report, "expert", expert, most)) &&
      succeeded(expectCount(report, "tensor", tensor, most / expert)));
}

LogicalResult PlacementAttr::verify(Reporter report, Holding kind,
                                    std::optional<unsigned> expertAxis,
                                    std::optional<unsigned> tensorAxis,
                                    int64_t blocks) {
  if ((expertAxis && kind != Holding::Whole) ||
      (tensorAxis && kind != Holding::Whole && kind != Holding::Partial))
    return report() << "cannot cut that axis of a tensor of the kind '"
                    << stringifyEnum(kind) << "'";
  return expectCount(report, "blocks", blocks, tensorAxis ? INT32_MAX : 1);
}

LogicalResult PipelineAttr::verify(Reporter report, int64_t chunks,
                                   int64_t groups, int64_t streams) {
  return success(
      succeeded(expectCount(report, "chunks", chunks, maxParts)) &&
      succeeded(expectCount(report, "groups", groups, maxParts / chunks)) &&
      succeeded(expectCount(report, "streams", streams, maxStreams)));
}

GridAttr moe::getGrid(ModuleOp module) {
  if (auto grid = module->getAttrOfType<GridAttr>(MoEDialect::gridAttrName))
    return grid;
  int64_t ranks = 1, tensor = 1;
  module.walk([&](Operation *op) {
    if (auto exchange = dyn_cast<AllToAllOp>(op);
        exchange && exchange.getRanks() > 1)
      ranks =
          std::max<int64_t>(ranks, exchange.getRanks() * exchange.getStride());
    else if (auto sum = dyn_cast<AllReduceOp>(op))
      tensor = std::max<int64_t>(tensor, sum.getRanks());
    else if (auto fan = dyn_cast<FanOutOp>(op))
      tensor = std::max<int64_t>(tensor, fan.getRanks());
  });
  return GridAttr::get(module.getContext(),
                       llvm::divideCeilSigned(ranks, tensor), tensor,
                       /*sequence=*/false);
}

PipelineAttr moe::getPipeline(FunctionOpInterface function) {
  auto pipeline =
      function->getAttrOfType<PipelineAttr>(MoEDialect::pipelineAttrName);
  return pipeline ? pipeline
                  : PipelineAttr::get(function.getContext(), 1, 1, 1);
}

static PlacementAttr orDefault(Attribute stated, Type type, Holding ifStatic) {
  if (auto placement = dyn_cast_or_null<PlacementAttr>(stated))
    return placement;
  auto tensor = dyn_cast<RankedTensorType>(type);
  bool isDynamic = tensor && !tensor.hasStaticShape();
  return PlacementAttr::get(type.getContext(),
                            isDynamic ? Holding::Tokens : ifStatic);
}

PlacementAttr moe::getArgumentPlacement(FunctionOpInterface function,
                                        unsigned index) {
  return orDefault(function.getArgAttr(index, MoEDialect::placementAttrName),
                   function.getArgumentTypes()[index], Holding::Whole);
}

PlacementAttr moe::getResultPlacement(FunctionOpInterface function,
                                      unsigned index) {
  return orDefault(function.getResultAttr(index, MoEDialect::placementAttrName),
                   function.getResultTypes()[index], Holding::Local);
}

SmallVector<Operation *> moe::getScheduleOps(Operation *op) {
  SmallVector<Operation *> ops;
  for (OpOperand &use : op->getUses())
    if (isScheduleOp(use.getOwner()) && use.getOperandNumber() == 0)
      ops.push_back(use.getOwner());
  return ops;
}
