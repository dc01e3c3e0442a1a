// Turns each function for one device into the program of every rank.

#include "Partition.h"

#include "../RowOps.h"
#include "moe/Dialect/Steps.h"
#include "moe/Transforms/Rewrite.h"

#include "mlir/Pass/PassManager.h"

namespace moe {
#define GEN_PASS_DEF_PARTITIONPASS
#include "moe/Transforms/Passes.h.inc"
} // namespace moe

using namespace mlir;
using namespace moe;

/// Refuses IR that has been through this pass, or through later ones.
static LogicalResult checkUntouched(ModuleOp module) {
  auto refuse = [](Operation *op, StringRef state) {
    return emitError(op->getLoc(), "cannot partition a layer that is already ")
           << state;
  };
  if (module->hasAttr(MoEDialect::gridAttrName) ||
      getGrid(module).countRanks() > 1)
    return refuse(module, "partitioned");
  WalkResult walk = module.walk([&](Operation *op) -> WalkResult {
    if (auto function = dyn_cast<func::FuncOp>(op);
        function && isPartOfStep(function))
      return refuse(op, "differentiated");
    if (isa<MatmulStageOp, RowStageOp>(op))
      return refuse(op, "fused");
    return success();
  });
  return failure(walk.wasInterrupted());
}

/// Brings a function to the form in which dimensions can be followed.
static LogicalResult prepare(func::FuncOp function) {
  RewritePatternSet patterns(function.getContext());
  populateResolveDimPatterns(patterns);
  unshareSplats(function);
  return rewriteFully(function, std::move(patterns));
}

namespace {
struct PartitionPass : moe::impl::PartitionPassBase<PartitionPass> {
  using PartitionPassBase::PartitionPassBase;

  void getDependentDialects(DialectRegistry &registry) const override {
    PartitionPassBase::getDependentDialects(registry);
    buildPreparation().getDependentDialects(registry);
  }

  static OpPassManager buildPreparation() {
    OpPassManager pm(ModuleOp::getOperationName());
    buildNormalizePipeline(pm);
    return pm;
  }

  LogicalResult sliceMLPs(func::FuncOp function, GridAttr grid) {
    FailureOr<Sections> sections;
    FailureOr<Widths> widths;
    // On a shard of its own, a shared expert needs no exchange if it is whole.
    // Cut, it would have the host wait for counts a second time.
    bool withDense =
        !grid.getSequence() || function.getOps<ExpertMatmulOp>().empty();
    auto analyse = [&] {
      return succeeded(prepare(function)) &&
             succeeded(sections = findSections(function)) &&
             succeeded(widths = chooseWidths(function, *sections,
                                             grid.getTensor(), withDense));
    };
    separateInits(function);
    if (!analyse())
      return failure();
    if (grid.getSequence() && withDense) {
      routeDenseMLPs(function, *widths, *sections);
      if (!analyse())
        return failure();
    }
    hasSlices |= !widths->dimensions.empty();
    return cutWidths(function, *widths, *sections, grid);
  }

  /// `routes` are the layer's own. The others are those of dense MLPs.
  LogicalResult moveSections(func::FuncOp function, GridAttr grid,
                             ArrayRef<RouteOp> routes) {
    FailureOr<Sections> sections;
    if (failed(prepare(function)) || failed(sections = findSections(function)))
      return failure();
    auto isRouted = [&](const Section &section) {
      return llvm::is_contained(routes, section.route);
    };
    int64_t owners = grid.getExpert();
    int64_t slices = grid.getSequence() ? grid.getTensor() : 1;
    if (owners > 1 &&
        failed(spreadExperts(
            function, llvm::filter_to_vector<1>(*sections, isRouted), owners)))
      return failure();
    return success(llvm::all_of(*sections, [&](const Section &section) {
      return succeeded(
          moveSection(section, {.owners = isRouted(section) ? owners : 1,
                                .slices = slices,
                                .stride = grid.getTensor() / slices,
                                .sparsity = owners,
                                .fixedTokens = fixedTokens}));
    }));
  }

  LogicalResult partition(func::FuncOp function, GridAttr grid) {
    if (!function.getBody().hasOneBlock())
      return function.emitOpError("cannot be partitioned with several blocks");
    for (auto op : function.getOps<linalg::GenericOp>())
      sinkScalars(op);
    if (failed(prepare(function)) || failed(placeTensors(function, grid)))
      return failure();
    auto routes = llvm::to_vector(function.getOps<RouteOp>());
    if ((grid.getTensor() > 1 && failed(sliceMLPs(function, grid))) ||
        (grid.countShards() > 1 &&
         failed(moveSections(function, grid, routes))))
      return failure();
    function.setType(FunctionType::get(&getContext(),
                                       function.front().getArgumentTypes(),
                                       function.getResultTypes()));
    return simplify(function);
  }

  LogicalResult run(ModuleOp module) {
    auto report = [&] { return emitError(module.getLoc()); };
    if (fixedTokens < 0)
      return report() << "expects 'fixed-tokens' not to be negative, but got "
                      << fixedTokens.getValue();
    auto grid = GridAttr::getChecked(
        report, &getContext(), expertParallel.getValue(),
        tensorParallel.getValue(), sequenceParallel && tensorParallel > 1);
    OpPassManager preparation = buildPreparation();
    if (!grid || failed(checkUntouched(module)) ||
        failed(runPipeline(preparation, module)))
      return failure();
    hasSlices = false;
    for (auto function : module.getOps<func::FuncOp>())
      if (function.isPublic() && failed(partition(function, grid)))
        return failure();
    if (grid.getTensor() > 1 && !hasSlices)
      return report() << "there is no MLP to cut into " << grid.getTensor()
                      << " slices";
    module->setAttr(MoEDialect::gridAttrName, grid);
    return success();
  }

  void runOnOperation() override {
    if (failed(run(getOperation())))
      signalPassFailure();
  }

  bool hasSlices = false;
};
} // namespace
