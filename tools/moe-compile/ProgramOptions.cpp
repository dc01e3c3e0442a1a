// Hands the command line's requests to the passes, in their order.

#include "ProgramOptions.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Transforms/Layouts.h"
#include "moe/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassManager.h"

using namespace llvm;
using namespace moe;

/// The compiler ignores it, and keeps it in a compiled module's source.
constexpr StringLiteral originalAttrName = "moe_run.original";

ProgramOptions::ProgramOptions(cl::OptionCategory &category)
    : expert("expert-parallel", cl::init(1), cl::value_desc("N"),
             cl::cat(category), cl::desc("Spread the experts over N ranks")),
      tensor("tensor-parallel", cl::init(1), cl::value_desc("N"),
             cl::cat(category), cl::desc("Cut each expert into N slices")),
      sequence("sequence-parallel", cl::cat(category),
               cl::desc("Give the ranks of those slices different tokens")),
      fixedTokens("fixed-tokens", cl::value_desc("N"), cl::cat(category),
                  cl::desc("Exchange N tokens a rank, with no host wait")),
      chunks("pipeline-chunks", cl::value_desc("N"), cl::cat(category),
             cl::desc("Take the received tokens in N chunks")),
      groups("pipeline-groups", cl::value_desc("N"), cl::cat(category),
             cl::desc("Take a rank's experts in N groups")),
      streams("pipeline-streams", cl::value_desc("N"), cl::cat(category),
              cl::desc("2 sends rows back on a stream of their own")),
      gradients(category) {}

Error ProgramOptions::validate() const {
  std::pair<const Count &, int64_t> limits[] = {
      {expert, MoEDialect::maxRanks},   {tensor, MoEDialect::maxRanks},
      {fixedTokens, INT32_MAX},         {chunks, PipelineAttr::maxParts},
      {groups, PipelineAttr::maxParts}, {streams, PipelineAttr::maxStreams}};
  for (auto [option, most] : limits)
    if (option.getNumOccurrences() && (option < 1 || option > most))
      return makeError("--{0} is {1}, but must be from 1 to {2}", option.ArgStr,
                       option.getValue(), most);
  return gradients.validate();
}

Grid moe::readGrid(mlir::ModuleOp module) {
  GridAttr grid = getGrid(module);
  return {{int(grid.getExpert()), int(grid.getTensor()), grid.getSequence()}};
}

StringRef moe::getOriginalText(mlir::ModuleOp module) {
  auto text = module->getAttrOfType<mlir::StringAttr>(originalAttrName);
  return text ? text.getValue() : "";
}

Error ProgramOptions::checkGrid(const Grid &grid) const {
  std::pair<const cl::Option &, bool> matches[] = {
      {expert, expert == grid.expert},
      {tensor, tensor == grid.tensor},
      {sequence, sequence == bool(grid.sequence) || grid.tensor == 1},
      {fixedTokens, false}};
  for (auto [option, isMatch] : matches)
    if (option.getNumOccurrences() && !isMatch)
      return makeError("the layer is already made for {0}, and --{1} cannot "
                       "change it",
                       grid.describe(), option.ArgStr);
  return Error::success();
}

Error moe::refuseForCompiled(StringRef path, StringRef option) {
  return makeError("'{0}' is compiled already; give --{1} to moe-compile", path,
                   option);
}

Error ProgramOptions::checkCompiled(StringRef path, const Grid &grid) const {
  for (const Count *option : {&fixedTokens, &chunks, &groups, &streams})
    if (option->getNumOccurrences())
      return refuseForCompiled(path, option->ArgStr);
  return differentiates() ? refuseForCompiled(path, "grad") : checkGrid(grid);
}

Error ProgramOptions::partition(mlir::ModuleOp module) const {
  mlir::PassManager pm(module.getContext());
  pm.addPass(createPartitionPass({.expertParallel = expert,
                                  .tensorParallel = tensor,
                                  .sequenceParallel = sequence,
                                  .fixedTokens = fixedTokens}));
  if (failed(pm.run(module)))
    return makeError("cannot partition the layer");
  return Error::success();
}

Error ProgramOptions::setPipeline(mlir::ModuleOp module) const {
  for (auto function : module.getOps<mlir::func::FuncOp>())
    if (failed(adjustPipeline(function, chunks, groups, streams)))
      return makeError("cannot pipeline the layer");
  return Error::success();
}

Error ProgramOptions::apply(mlir::ModuleOp module, StringRef function) const {
  mlir::OwningOpRef<mlir::ModuleOp> original;
  if (Grid grid = readGrid(module); grid.hasSeveralRanks()) {
    if (Error error = checkGrid(grid))
      return error;
  } else if (expert > 1 || tensor > 1 || fixedTokens) {
    original = module.clone();
    if (Error error = partition(module))
      return error;
  }
  if (Error error = gradients.apply(module, function))
    return error;
  if (original) {
    if (Error error = gradients.apply(*original, function))
      return error;
    std::string text;
    raw_string_ostream(text) << *original;
    module->setAttr(originalAttrName,
                    mlir::StringAttr::get(module.getContext(), text));
  }
  return setPipeline(module);
}
