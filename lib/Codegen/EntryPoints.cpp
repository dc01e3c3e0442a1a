// Emits the host code that runs a function's stages as its schedule says.

#include "EntryPoints.h"
#include "Balancing.h"
#include "Collectives.h"
#include "moe/Transforms/Layouts.h"
#include "moe/Transforms/Passes.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;

static void runKernels(Host &host, Backend &backend, Operation *stage) {
  TypeSwitch<Operation *>(stage)
      .Case<MatmulStageOp, OuterProductOp, RowStageOp, RouteOp>(
          [&](auto op) { backend.run(host, op); })
      .Case([&](KeepBestOp op) { runKeepBest(host, backend, op); })
      .Case([&](SinkhornOp op) { runSinkhorn(host, backend, op); });
}

namespace {
class RunEmitter {
public:
  RunEmitter(ModuleOp output, func::FuncOp function, StringRef name,
             Backend &backend, const Target &target)
      : function(function), backend(backend),
        host(output, name, function, backend),
        collectives(host, backend, function, target) {
    for (Operation &op : function.front())
      if (isStage(&op))
        numbers.try_emplace(&op, numbers.size());
  }

  void emit() {
    for (Operation &op : function.front())
      TypeSwitch<Operation *>(&op)
          .Case([&](ShareCountsOp share) {
            collectives.shareCounts(share);
            auto exchange = share.getSubject().getDefiningOp<AllToAllOp>();
            observe("share_counts", exchange.getResultCounts());
          })
          .Case(
              [&](StartOp start) { collectives.start(start, namePart(start)); })
          .Case([&](WaitOp wait) { collectives.wait(wait); })
          .Case([&](RunOp run) { runPart(run); })
          .Default([&](Operation *stage) {
            if (isStage(stage) && !isDeferred(stage))
              runWhole(stage);
          });
    host.kb.finish();
  }

private:
  std::string nameStage(Operation *stage) const {
    auto exchange = dyn_cast<AllToAllOp>(stage);
    return llvm::formatv("{0}{1} {2}", stage->getName().stripDialect(),
                         exchange && exchange.getBack() ? " back" : "",
                         numbers.at(stage));
  }

  template <typename Op>
  std::string namePart(Op op) const {
    std::string name = nameStage(op.getSubject().getDefiningOp());
    Cuts cuts(op->getOperands().back().template getDefiningOp<AllToAllOp>());
    if (op.getChunk() && cuts.chunks > 1)
      name += ", chunk " + std::to_string(*op.getChunk());
    if (op.getGroup() && cuts.groups > 1)
      name += ", group " + std::to_string(*op.getGroup());
    return name;
  }

  /// Reports `counts` too, if they are the load of experts.
  void observe(StringRef name, Value counts = nullptr) {
    KernelBuilder &kb = host.kb;
    constexpr size_t member = offsetof(MoeAbiCall, observe);
    kb.when(differ(host.getInteger(member), 0), [&] {
      Val data = kb.make<LLVM::ZeroOp>(kb.getPointerType()), experts = 0;
      if (counts && groupsProducts(counts)) {
        data = host.getData(counts).address;
        experts = host.getRows(counts);
      }
      host.callRuntime("moe_observe", member,
                       {host.getText(name), data, experts});
    });
  }

  void runWhole(Operation *stage) {
    if (auto sum = dyn_cast<AllReduceOp>(stage))
      collectives.allReduce(sum, nameStage(stage));
    else
      runKernels(host, backend, stage);
    auto route = dyn_cast<RouteOp>(stage);
    observe(nameStage(stage), route ? route.getCounts() : nullptr);
  }

  /// A function of the call and a `Part`, so that parts share their kernels.
  LLVM::LLVMFuncOp getPartFunction(Operation *stage) {
    LLVM::LLVMFuncOp &known = partFunctions[stage];
    if (known)
      return known;
    Host inner(host.kb.getModule(),
               llvm::formatv("{0}_part_{1}", host.kb.getFunction().getName(),
                             numbers.at(stage))
                   .str(),
               function, backend);
    auto next = [&] { return inner.kb.addParameter(inner.kb.getI64Type()); };
    inner.part = Part{next(), next(), next(), next()};
    runKernels(inner, backend, stage);
    inner.kb.finish();
    inner.kb.makeInternal();
    return known = inner.kb.getFunction();
  }

  void runPart(RunOp op) {
    Operation *stage = op.getSubject().getDefiningOp();
    auto exchange = op.getExchange().getDefiningOp<AllToAllOp>();
    auto chunk = int64_t(*op.getChunk()), group = int64_t(*op.getGroup());
    int64_t firstExpert = 0, endExpert = 0;
    auto matmul = dyn_cast<MatmulStageOp>(stage);
    if (matmul) {
      int64_t experts = matmul.getCounts().getType().getDimSize(0);
      int64_t groups = Cuts(exchange).groups;
      firstExpert = group * experts / groups;
      endExpert = (group + 1) * experts / groups;
      group = MOE_ABI_ALL;
    }
    LLVM::LLVMFuncOp callee = getPartFunction(stage);
    KernelBuilder &kb = host.kb;
    auto call = [&](Val first, Val end) {
      LLVM::CallOp::create(
          kb, callee,
          kb.materialize({host.getCall(), first, end, firstExpert, endExpert}));
    };
    collectives.forEachRun(exchange, chunk, group, call);
    // The part with the first token zeroes dead rows, so there has to be one.
    if (matmul && matmul.getZeroDeadRows() && chunk == 0 && firstExpert == 0)
      kb.when(equal(collectives.countLiveRows(exchange), 0),
              [&] { call(0, 0); });
    observe(namePart(op));
  }

  func::FuncOp function;
  Backend &backend;
  Host host;
  Collectives collectives;
  DenseMap<Operation *, int64_t> numbers;
  DenseMap<Operation *, LLVM::LLVMFuncOp> partFunctions;
};
} // namespace

void moe::defineEntryPoints(ModuleOp output, func::FuncOp function,
                            unsigned number, Backend &backend,
                            const Target &target) {
  Host sizes(output, "moe_workspace_" + std::to_string(number), function,
             backend);
  sizes.kb.finish(sizes.getWorkspaceBytes());
  RunEmitter(output, function, "moe_run_" + std::to_string(number), backend,
             target)
      .emit();
}
