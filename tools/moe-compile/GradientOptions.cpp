// Hands the command line's requests to --moe-differentiate.

#include "GradientOptions.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Transforms/Passes.h"

#include "mlir/Pass/PassManager.h"

using namespace llvm;
using namespace moe;

bool GradientOptions::NameParser::parse(cl::Option &option, StringRef,
                                        StringRef text, std::string &name) {
  name = text;
  return text.data() && text.empty() && option.error("a name is empty");
}

GradientOptions::GradientOptions(cl::OptionCategory &category)
    : wrt("grad", cl::ValueOptional, cl::CommaSeparated,
          cl::value_desc("names"), cl::cat(category),
          cl::desc("Differentiate by these arguments; by default, all floats")),
      of("grad-of", cl::CommaSeparated, cl::value_desc("names"),
         cl::cat(category),
         cl::desc("The results that have gradients; by default, all floats")),
      accumulate("accumulate", cl::CommaSeparated, cl::value_desc("names"),
                 cl::cat(category),
                 cl::desc("Add these arguments' gradients to given f32 ones")),
      recompute("recompute", cl::value_desc("policy"), cl::cat(category),
                cl::desc("none, activation or elementwise (the default)")),
      deferWeights("defer-weight-gradients", cl::cat(category),
                   cl::desc("Leave the weights' gradients to a third call")) {}

Error GradientOptions::validate() const {
  for (const cl::Option &option :
       std::initializer_list<std::reference_wrapper<const cl::Option>>{
           of, accumulate, recompute, deferWeights})
    if (option.getNumOccurrences() && !isRequested())
      return makeError("--{0} needs --grad", option.ArgStr);
  if (wrt.size() > 1 && is_contained(wrt, ""))
    return makeError("--grad without names stands for all arguments, so it "
                     "cannot be given again");
  return Error::success();
}

Error GradientOptions::apply(mlir::ModuleOp module, StringRef function) const {
  if (!isRequested())
    return Error::success();
  DifferentiatePassOptions options;
  options.function = function;
  if (!wrt.front().empty())
    options.wrt.assign(wrt.begin(), wrt.end());
  options.of.assign(of.begin(), of.end());
  options.accumulate.assign(accumulate.begin(), accumulate.end());
  if (recompute.getNumOccurrences())
    options.recompute = recompute;
  options.deferWeights = deferWeights;

  mlir::PassManager pm(module.getContext());
  pm.addPass(createDifferentiatePass(options));
  if (failed(pm.run(module)))
    return makeError("cannot differentiate the layer");
  return Error::success();
}
