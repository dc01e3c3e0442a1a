// The CPU back end, with its row and route stages.

#include "../Backends.h"
#include "../RowStage.h"
#include "../StageRows.h"
#include "Matmul.h"
#include "OuterProduct.h"
#include "Task.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

/// About the elements that make an item worth handing to another thread.
static constexpr int64_t rowItemWork = 16 << 10;

/// A counting sort. `counts` serves as the cursors, so it needs no scratch.
static void emitRoute(Task &task, RouteOp op) {
  KernelBuilder &kb = task.kb;
  TensorRef ids = task.getTensor(op.getIds());
  TensorRef counts = task.getTensor(op.getCounts());
  TensorRef slots = task.getTensor(op.getSlots());
  TensorRef sources = task.getTensor(op.getSources());
  Val tokens = task.getRows(op.getIds());
  int64_t k = ids.shape[1], experts = op.getExperts();

  auto forEachRoute = [&](function_ref<void(Val, Val, Val)> body) {
    bool byChoice = op.getByChoice();
    kb.forEach(byChoice ? k : tokens, [&](Val outer) {
      kb.forEach(byChoice ? tokens : k, [&](Val inner) {
        Val token = byChoice ? inner : outer, choice = byChoice ? outer : inner;
        Val id = ids.load({token, choice});
        kb.when((id >= 0) & (id < experts), [&] {
          Val before = counts.load(id);
          counts.store(id, before + 1);
          body(token, choice, before);
        });
      });
    });
  };
  // Replaces each count by a function of it and a running value.
  auto scan = [&](function_ref<std::pair<Val, Val>(Val, Val)> step) {
    kb.loop(experts, kb.i32(0), [&](Val expert, const Vals &running) {
      auto [stored, next] = step(counts.load(expert), running[0]);
      counts.store(expert, stored);
      return Vals{next};
    });
  };

  kb.forEach(experts, [&](Val expert) { counts.store(expert, 0); });
  kb.forEach(tokens * k, [&](Val route) {
    (slots.data + route).store(-1);
    sources.store(route, -1);
  });
  forEachRoute([](Val, Val, Val) {});
  scan([](Val count, Val start) { return std::pair(start, start + count); });
  forEachRoute([&](Val token, Val choice, Val row) {
    slots.store({token, choice}, row);
    sources.store(row, token * k + choice);
  });
  scan([](Val end, Val start) { return std::pair(end - start, end); });
}

namespace {
class CpuBackend : public Backend {
public:
  CpuBackend(ModuleOp module, const Isa &isa) : module(module), isa(isa) {}

  FailureOr<SmallVector<int64_t>> beginFunction(func::FuncOp function,
                                                unsigned number) override {
    packing = PackedArguments(function, isa);
    packing.defineEntryPoints(module,
                              "moe_pack_" + std::to_string(number) + "_");
    return llvm::to_vector(packing.getMatrixBytes());
  }

  Val getScratchBytes(Host &host, Operation *stage) override {
    if (auto outer = dyn_cast<OuterProductOp>(stage))
      return getOuterProductScratchBytes(host, outer, isa);
    auto op = dyn_cast<MatmulStageOp>(stage);
    return op ? MatmulScratch(host, op, MatmulPlan(op, isa)).totalBytes : 0;
  }

  void run(Host &host, MatmulStageOp op) override {
    runMatmul(host, op, MatmulPlan(op, isa), packing);
  }

  void run(Host &host, OuterProductOp op) override {
    runOuterProduct(host, op, isa);
  }

  void run(Host &host, RowStageOp op) override {
    Task task(host, op);
    KernelBuilder &kb = task.kb;
    Team team;
    // Wide chunks share the lookups and branches of a combine.
    team.lanes = isa.lanes * (getIndependentWidth(op) ? 4 : 1);
    int64_t itemRows = llvm::divideCeilSigned(rowItemWork, estimateRowWork(op));
    Ptr temporaries = kb.allocate(kb.getI8Type(), getTemporaryBytes(op));
    RowRange rows = getRowsToRun(host, op);
    task.forEachItem({}, [&](Val item, const Vals &) {
      Val first = task.pass(rows.first) + item * itemRows;
      kb.forEach({first, min(first + itemRows, task.pass(rows.end))},
                 [&](Val row) { emitRow(task, op, team, row, temporaries); });
      return Vals();
    });
    task.launch(ceilDiv(rows.size(), itemRows));
  }

  void run(Host &host, RouteOp op) override {
    Task task(host, op);
    task.once([&] { emitRoute(task, op); });
  }

  void runTeams(Host &host, Operation *stage, StringRef role, Val items,
                TeamBody body) override {
    Task task(host, stage, role);
    Team team;
    team.lanes = isa.lanes;
    task.forEachItem({}, [&](Val item, const Vals &) {
      body(task, team, item);
      return Vals();
    });
    task.launch(host.kb.i64(items));
  }

  void describe(llvm::json::Object &manifest) override {
    manifest["target"] = "cpu";
    manifest["features"] = llvm::json::Array(isa.getFeatures());
  }

private:
  ModuleOp module;
  const Isa &isa;
  PackedArguments packing;
};
} // namespace

std::unique_ptr<Backend> moe::createCpuBackend(ModuleOp module,
                                               const Isa &isa) {
  return std::make_unique<CpuBackend>(module, isa);
}
