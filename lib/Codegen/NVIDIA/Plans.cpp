// Shows a function's schedule, for users and for the tuner.

#include "moe/Codegen/Plans.h"
#include "moe/Dialect/MoEOps.h"
#include "moe/Transforms/Extent.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;

static std::string describe(MatmulStageOp op) {
  return llvm::formatv("{0}", op.getWeightsType());
}

LogicalResult moe::printPlans(func::FuncOp function, const Target &target,
                              const Tuning &tuning, raw_ostream &stream) {
  for (auto op : function.getOps<MatmulStageOp>())
    stream << describe(op) << "\n  general\n";
  return success();
}

std::vector<Candidates> moe::listPlans(func::FuncOp function,
                                       const Target &target,
                                       ArrayRef<int64_t> argumentRows) {
  std::vector<Candidates> all;
  if (!target.isHopper)
    return all;
  for (auto op : function.getOps<MatmulStageOp>()) {
    Extent rows = *getRows(op);
    all.push_back(
        {describe(op),
         rows.times * (rows.isStatic() ? 1 : argumentRows[rows.argument]),
         {{"general"}}});
  }
  return all;
}
