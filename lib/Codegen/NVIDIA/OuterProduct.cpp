// An outer product on any GPU. A block streams one part of a tile's terms
// through a ring in shared memory, where both operands lie as they do in global
// memory, and then passes its sums through the same memory.

#include "OuterProduct.h"
#include "FactorCopy.h"
#include "Hopper/OuterProduct.h"
#include "Instructions.h"
#include "Multiplier.h"
#include "OuterSums.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

static Vals multiply(DeviceKernel &kernel, const OuterPlan &plan,
                     const OuterTile &place, const Multiplier &multiplier) {
  KernelBuilder &kb = kernel.kb;
  const TilePlan &tile = plan.tile;
  Ptr shared = kernel.getSharedMemory(0);
  SharedTile lhs{shared.as(plan.op.getLhs().getType().getElementType()),
                 tile.depth, tile.rows};
  SharedTile rhs{
      (shared + lhs.getBytes()).as(plan.op.getRhs().getType().getElementType()),
      tile.depth, tile.columns};
  int64_t bufferBytes = lhs.getBytes() + rhs.getBytes();
  kernel.getSharedMemory(bufferBytes * tile.stages);

  FactorCopy lhsCopy(kernel, plan, Side::Lhs, place, tile.rows, tile.threads);
  FactorCopy rhsCopy(kernel, plan, Side::Rhs, place, tile.columns,
                     tile.threads);
  auto load = [&](Val step, Val buffer) {
    lhsCopy.start(lhs.movedBy(buffer * bufferBytes).data, step);
    rhsCopy.start(rhs.movedBy(buffer * bufferBytes).data, step);
  };
  auto use = [&](Val, Val buffer, const Vals &sums) {
    SharedTile currentLhs = lhs.movedBy(buffer * bufferBytes);
    return multiplier.multiply(currentLhs, rhs.movedBy(buffer * bufferBytes),
                               sums);
  };
  return pipeline(kb, ceilDiv(place.terms.rows, tile.depth), tile.stages,
                  Vals(tile.rows * tile.columns / tile.threads, kb.f32(0)),
                  load, use);
}

static Launch generateGeneral(Host &host, DeviceModule &device,
                              const OuterPlan &plan) {
  const TilePlan &tile = plan.tile;
  DeviceKernel kernel(host, device, plan.op, "by" + std::to_string(tile.rows),
                      tile.threads);
  KernelBuilder &kb = kernel.kb;
  OuterSums writer(kernel, plan);
  OuterTile place =
      plan.locate(getBlockIndex(kb), writer.getParts(), [&](Val expert) {
        return findGroup(kernel, plan.op, expert);
      });
  std::unique_ptr<Multiplier> multiplier =
      Multiplier::create(kb,
                         {plan.tensorCoreElement, /*rowsDepthFirst=*/true,
                          /*weightsDepthFirst=*/true},
                         tile);
  Vals sums = multiply(kernel, plan, place, *multiplier);

  Ptr memory = kernel.getSharedMemory(int64_t(tile.rows) * tile.columns * 4);
  SharedTile staged{memory.as(kb.getF32Type()), tile.rows, tile.columns};
  multiplier->drain(sums, [&](Val row, Val column, Val values) {
    staged.at(row, column).store(values, int64_t(values.getLanes()) * 4);
  });
  synchronizeBlock(kb);
  writer.write(staged, place, getThreadIndex(kb), tile.threads);
  return kernel.finish(plan.countParts(host) *
                       (plan.experts * plan.countTiles()));
}

Val nvidia::getOuterProductScratchBytes(Host &host, OuterProductOp op,
                                        const Target &target) {
  return OuterPlan(op, target).getScratchBytes(host);
}

void nvidia::runOuterProduct(Host &host, DeviceModule &device,
                             OuterProductOp op, const Target &target) {
  OuterPlan plan(op, target);
  // Memory bounds the time of a bias's gradient, on any kernel.
  if (target.isHopper && !plan.usesWgmma && plan.height > 1)
    emitRemark(op.getLoc(), "this outer product runs on the general kernel: ")
        << plan.obstacle;
  if (plan.usesWgmma)
    hopper::runOuterProduct(host, device, plan);
  else
    generateGeneral(host, device, plan).enqueue(host);
  if (plan.mostParts > 1)
    OuterSums::generateTotal(host, device, plan).enqueue(host);
}
