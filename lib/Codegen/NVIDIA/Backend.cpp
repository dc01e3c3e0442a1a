// The CUDA back end.

#include "../Backends.h"
#include "OuterProduct.h"
#include "ScheduledMatmul.h"
#include "Stages.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

namespace {
class CudaBackend : public Backend {
public:
  CudaBackend(ModuleOp module, const Target &target, const Tuning &tuning)
      : device(module, target.sm), target(target), tuning(tuning) {}

  FailureOr<SmallVector<int64_t>> beginFunction(func::FuncOp function,
                                                unsigned) override {
    FailureOr<Schedule> made = Schedule::create(function, target, tuning);
    if (failed(made))
      return failure();
    schedule = std::move(*made);
    return SmallVector<int64_t>(function.getNumArguments(), 0);
  }

  Val getScratchBytes(Host &host, Operation *stage) override {
    if (auto matmul = dyn_cast<MatmulStageOp>(stage))
      return getMatmulScratchBytes(schedule.getEntry(matmul));
    if (auto outer = dyn_cast<OuterProductOp>(stage))
      return getOuterProductScratchBytes(host, outer, target);
    auto route = dyn_cast<RouteOp>(stage);
    return route ? getRouteScratchBytes(host, route) : 0;
  }

  void run(Host &host, MatmulStageOp op) override {
    const Schedule::Entry &entry = schedule.getEntry(op);
    if (target.isHopper && !entry.stage.obstacle.empty() &&
        !op.getBatchInvariant())
      emitRemark(op.getLoc(), "this product runs on the general kernel: ")
          << entry.stage.obstacle;
    Val isSummed = runMatmul(host, device, entry);
    if (RowStageOp combine = entry.stage.getSummable())
      summedCombines[combine] = isSummed;
  }
  void run(Host &host, OuterProductOp op) override {
    runOuterProduct(host, device, op, target);
  }
  void run(Host &host, RowStageOp op) override {
    if (!joinsRoute(op))
      generateRows(host, device, op)
          .unless(summedCombines.lookup(op))
          .enqueue(host);
  }
  void run(Host &host, RouteOp op) override { runRoute(host, device, op); }
  void runTeams(Host &host, Operation *stage, StringRef role, Val items,
                TeamBody body) override {
    generateTeams(host, device, stage, role, items, body).enqueue(host);
  }

  void describe(llvm::json::Object &manifest) override {
    manifest["target"] = "cuda";
    manifest["features"] = llvm::json::Array();
    manifest["sm"] = target.sm;
    manifest["exact_sm"] = target.isHopper;
    manifest["kernels"] = std::move(device.kernels);
  }

private:
  DeviceModule device;
  Target target;
  const Tuning &tuning;
  Schedule schedule;
  /// Whether, in this call, the matmul before it has done a combine.
  DenseMap<Operation *, Val> summedCombines;
};
} // namespace

std::unique_ptr<Backend> moe::createCudaBackend(ModuleOp module,
                                                const Target &target,
                                                const Tuning &tuning) {
  return std::make_unique<CudaBackend>(module, target, tuning);
}
