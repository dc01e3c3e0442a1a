// Decides which arguments can be packed ahead of time, and lays them out.

#include "PackedArguments.h"
#include "PackWeights.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

/// The argument that `weights` views, if each matrix lies in its own.
static BlockArgument getSource(Value weights) {
  StridedView view = *resolveView(weights);
  auto argument = dyn_cast<BlockArgument>(view.root);
  auto type = cast<ShapedType>(view.root.getType());
  if (!argument || !type.hasStaticShape() ||
      type.getRank() != int64_t(view.strides.size()) ||
      (type.getRank() == 3 && !view.keepsRows))
    return nullptr;
  return argument;
}

static bool isOnlyWeightsOf(Value tensor,
                            const llvm::SmallPtrSetImpl<Operation *> &stages) {
  return llvm::all_of(tensor.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (isViewOp(user))
      return isOnlyWeightsOf(user->getResult(0), stages);
    return stages.contains(user) &&
           llvm::any_of(cast<MatmulStageOp>(user).getWeightsMutable(),
                        [&](OpOperand &weights) { return &weights == &use; });
  });
}

PackedArguments::PackedArguments(func::FuncOp function, const Isa &isa)
    : matrixBytes(function.getNumArguments(), 0) {
  auto matmuls = function.getOps<MatmulStageOp>();
  for (MatmulStageOp op : matmuls)
    stages.insert(op);
  // A stage packs both its products or neither, and an argument all its parts.
  auto needsPlainWeights = [&](MatmulStageOp op) {
    return llvm::any_of(op.getWeights(), [&](Value weights) {
      BlockArgument argument = getSource(weights);
      return !argument || !isOnlyWeightsOf(argument, stages);
    });
  };
  for (bool changed = true; std::exchange(changed, false);)
    for (MatmulStageOp op : matmuls)
      if (needsPlainWeights(op) && stages.erase(op))
        changed = true;

  for (MatmulStageOp op : matmuls)
    for (Value weights : op.getWeights()) {
      if (!stages.contains(op) || find(op, weights))
        continue;
      BlockArgument argument = getSource(weights);
      int64_t &bytes = matrixBytes[argument.getArgNumber()];
      parts.push_back({weights, MatmulPlan(op, isa), argument, bytes});
      bytes += parts.back().plan.getPackedBytes();
    }
}

std::optional<PackedArguments::Place>
PackedArguments::find(MatmulStageOp op, Value weights) const {
  if (!stages.contains(op))
    return std::nullopt;
  for (const Part &part : parts)
    if (part.weights == weights && part.plan.layout == op.getLayout())
      return Place{part.argument, part.offset,
                   matrixBytes[part.argument.getArgNumber()]};
  return std::nullopt;
}

Val PackedArguments::isPacked(Host &host, MatmulStageOp op) const {
  return stages.contains(op) ? host.getInteger(offsetof(MoeAbiCall, packed))
                             : 0;
}

void PackedArguments::defineEntryPoints(ModuleOp module,
                                        StringRef prefix) const {
  Type pointer = LLVM::LLVMPointerType::get(module.getContext());
  for (auto [number, bytes] : llvm::enumerate(matrixBytes)) {
    if (bytes == 0)
      continue;
    KernelBuilder kb(module, module.getLoc(), (prefix + Twine(number)).str(),
                     {pointer, pointer});
    for (const Part &part : parts) {
      if (part.argument.getArgNumber() != number)
        continue;
      const MatmulPlan &plan = part.plan;
      Ptr plain = Ptr{kb.parameter(0), plan.tile.weight} +
                  resolveView(part.weights)->offset;
      Ptr packed = Ptr{kb.parameter(1), kb.getI8Type()} + part.offset;
      int64_t vectorBytes = plan.units * plan.tile.getUnitBytes();
      // Few vectors at a time, so that the places written stay in the cache.
      constexpr int64_t batch = 8;
      kb.forEach({0, plan.vectors, batch}, [&](Val first) {
        packWeights(kb, plan, getPlainMatrix(plan, part.weights, plain),
                    {first, min(plan.vectors - first, batch), 0, plan.units},
                    packed + first * vectorBytes, vectorBytes);
      });
    }
    kb.finish();
  }
}
