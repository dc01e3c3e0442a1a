// The CUDA back end.

#include "../Backends.h"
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
    return SmallVector<int64_t>(function.getNumArguments(), 0);
  }

  Val getScratchBytes(Host &host, Operation *stage) override {
    auto route = dyn_cast<RouteOp>(stage);
    return route ? getRouteScratchBytes(host, route) : 0;
  }

  void run(Host &host, MatmulStageOp op) override {
    generateMatmul(host, device, op).enqueue(host);
  }
  void run(Host &host, RowStageOp op) override {
    if (!joinsRoute(op))
      generateRows(host, device, op).enqueue(host);
  }
  void run(Host &host, RouteOp op) override { runRoute(host, device, op); }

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
};
} // namespace

std::unique_ptr<Backend> moe::createCudaBackend(ModuleOp module,
                                                const Target &target,
                                                const Tuning &tuning) {
  return std::make_unique<CudaBackend>(module, target, tuning);
}
