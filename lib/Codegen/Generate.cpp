// Replaces each public function by the entry points of a compiled module.

#include "Backends.h"
#include "EntryPoints.h"
#include "Manifest.h"
#include "moe/Codegen/MachineCode.h"
#include "moe/Codegen/Passes.h"
#include "moe/Transforms/Layouts.h"
#include "moe/Transforms/Passes.h"
#include "moe/Transforms/Views.h"

#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

namespace moe {
#define GEN_PASS_DEF_GENERATEPASS
#include "moe/Codegen/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// Whether an op in a scalar body uses `value`, which is defined outside it.
static bool isReadInBody(Value value) {
  return llvm::any_of(value.getUsers(), [](Operation *user) {
    return user->getParentOfType<linalg::GenericOp>() ||
           user->getParentOfType<MatmulStageOp>();
  });
}

/// Whether each step of the schedule names what it can, and each transfer that
/// starts is waited for.
static bool isScheduled(func::FuncOp function) {
  std::multiset<std::tuple<Operation *, const void *, const void *>> inFlight;
  llvm::SmallPtrSet<Value, 4> counted;
  for (Operation &op : function.front()) {
    if (isa<AllToAllOp>(op) && !isDeferred(&op))
      return false;
    if (!isScheduleOp(&op))
      continue;
    auto exchange = op.getOperands().back().getDefiningOp<AllToAllOp>();
    if (!exchange)
      return false;
    auto chunk = op.getAttrOfType<IntegerAttr>("chunk");
    auto group = op.getAttrOfType<IntegerAttr>("group");
    Cuts cuts(exchange);
    if (bool(chunk) != bool(group) ||
        (chunk && (chunk.getValue().uge(cuts.chunks) ||
                   group.getValue().uge(cuts.groups))))
      return false;
    std::tuple transfer(exchange.getOperation(), chunk.getAsOpaquePointer(),
                        group.getAsOpaquePointer());
    bool fits =
        TypeSwitch<Operation *, bool>(&op)
            .Case([&](StartOp start) {
              inFlight.insert(transfer);
              return start.getStream() < PipelineAttr::maxStreams &&
                     (!exchange.getCounts() ||
                      counted.contains(exchange.getCounts()));
            })
            .Case([&](WaitOp) { return inFlight.erase(transfer) == 1; })
            .Case([&](RunOp run) {
              Operation *stage = run.getSubject().getDefiningOp();
              auto matmul = dyn_cast_or_null<MatmulStageOp>(stage);
              return chunk && (isa_and_nonnull<RowStageOp>(stage) ||
                               (matmul && matmul.getCounts() &&
                                matmul.getCounts().getDefiningOp<RouteOp>()));
            })
            .Default([&](Operation *) {
              counted.insert(exchange.getCounts());
              return bool(exchange.getCounts());
            });
    if (!fits)
      return false;
  }
  return inFlight.empty();
}

static LogicalResult checkPlanned(func::FuncOp function) {
  auto isPlanned = [](Operation &op) {
    if (!isStage(&op))
      return llvm::all_of(op.getResults(), [&](Value result) {
        return !isa<ShapedType>(result.getType()) || isViewOp(&op) ||
               getSplatValue(result) || op.hasTrait<OpTrait::ConstantLike>();
      });
    auto buffers = op.getAttrOfType<DenseI64ArrayAttr>(buffersAttrName);
    SetVector<Value> captured;
    getUsedValuesDefinedAbove(op.getRegions(), captured);
    return buffers && buffers.size() == op.getNumResults() &&
           llvm::all_of(captured, [&](Value value) {
             return isa<TensorType>(value.getType()) ||
                    matchPattern(value, m_Constant()) || !isReadInBody(value);
           });
  };
  if (!function.getBody().hasOneBlock() ||
      !llvm::all_of(function.front(), isPlanned) || !isScheduled(function) ||
      !llvm::all_of(function.getArguments(), resolveView) ||
      !llvm::all_of(function.front().back().getOperands(), [](Value result) {
        return result.getDefiningOp() && isStage(result.getDefiningOp());
      }))
    return function.emitOpError(
        "needs --moe-fuse, --moe-schedule and --moe-plan-memory first");
  return success();
}

namespace {
struct GeneratePass : moe::impl::GeneratePassBase<GeneratePass> {
  using GeneratePassBase::GeneratePassBase;
  GeneratePass(GeneratePassOptions options, Tuning tuning)
      : GeneratePassBase(std::move(options)), tuning(std::move(tuning)) {}

  LogicalResult generate(ModuleOp module) {
    FailureOr<Target> machine = parseTarget(target, module.getLoc());
    if (failed(machine))
      return failure();
    // Apart from the input, whose names could be those of generated functions.
    OwningOpRef<ModuleOp> output = ModuleOp::create(module.getLoc());
    std::unique_ptr<Backend> backend =
        machine->isCuda() ? createCudaBackend(*output, *machine, tuning)
                          : createCpuBackend(*output, *machine->isa);

    llvm::json::Array functions;
    for (auto function : module.getOps<func::FuncOp>()) {
      if (!function.isPublic())
        continue;
      if (failed(checkPlanned(function)))
        return failure();
      FailureOr<SmallVector<int64_t>> packedBytes =
          backend->beginFunction(function, functions.size());
      if (failed(packedBytes))
        return failure();
      FailureOr<llvm::json::Object> entry =
          describeFunction(function, *packedBytes);
      if (failed(entry))
        return failure();
      defineEntryPoints(*output, function, functions.size(), *backend,
                        *machine);
      functions.push_back(std::move(*entry));
    }
    if (functions.empty())
      return emitError(module.getLoc(),
                       "there is no public function to compile");

    llvm::json::Object manifest{{"abi", MOE_ABI_VERSION},
                                {"functions", std::move(functions)}};
    backend->describe(manifest);
    describeGrid(module, manifest);
    addTextGlobal(
        *output, manifestSymbol,
        llvm::formatv("{0}", llvm::json::Value(std::move(manifest))).str());
    module.getBodyRegion().takeBody(output->getBodyRegion());
    return success();
  }

  void runOnOperation() override {
    if (!getOperation().lookupSymbol<LLVM::GlobalOp>(manifestSymbol) &&
        failed(generate(getOperation())))
      signalPassFailure();
  }

  static constexpr StringLiteral manifestSymbol = "moe_manifest";
  Tuning tuning;
};
} // namespace

std::unique_ptr<Pass> moe::createGeneratePass(GeneratePassOptions options,
                                              Tuning tuning) {
  return std::make_unique<GeneratePass>(std::move(options), std::move(tuning));
}
