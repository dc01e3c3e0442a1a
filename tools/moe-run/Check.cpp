// Judges each function of a run by the reference. The probe and the reference
// load the arguments anew, in the layout that they need, so that they are never
// in memory twice.

#include "Check.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Reference/Reference.h"

using namespace llvm;
using namespace moe;

/// The inputs that `function` got in the run that gave `results`.
static Bindings bindAlone(const Step::Function &function,
                          const Bindings &bindings, ArrayRef<Tensor> results) {
  Bindings own;
  for (auto [number, input] : enumerate(function.inputs)) {
    if (!input.isSaved) {
      own.arguments.push_back(bindings.arguments[input.number]);
      continue;
    }
    const Tensor &saved = results[input.number];
    own.arguments.push_back({.name = function.getInfo().arguments[number].name,
                             .dtype = saved.getDType(),
                             .shape = Shape(saved.getShape()),
                             .saved = &saved});
  }
  return own;
}

/// The ids that `function` selects on the layer's target.
static Expected<Tensors> findSelections(const Layer &layer, StringRef function,
                                        const Bindings &bindings,
                                        const ExecutionOptions &options) {
  auto source = buildProbe(layer.getSource(), function);
  if (!source)
    return source.takeError();
  if (!*source)
    return Tensors();
  Expected<Layer> probe =
      layer.compileSibling(**source, layer.getCompileOptions());
  if (!probe)
    return probe.takeError();
  return runOnce(*probe, bindings, options);
}

static Expected<Tensors> loadOnHost(const Bindings &bindings, int threads) {
  Tensors tensors = bindings.plan();
  if (Error error = allocateAll(to_vector(make_pointer_range(tensors))))
    return error;
  Loader loader(threads);
  for (auto [binding, tensor] : zip_equal(bindings.arguments, tensors))
    if (Error error = loader.load(binding, tensor))
      return error;
  return tensors;
}

static Expected<Verdict> judge(const Layer &layer,
                               const Step::Function &function,
                               const Bindings &bindings,
                               const ExecutionOptions &options,
                               ArrayRef<Tensor> results) {
  Bindings own = bindAlone(function, bindings, results);
  Expected<Tensors> selections =
      findSelections(layer, function.getName(), own, options);
  if (!selections)
    return selections.takeError();
  Expected<Tensors> arguments = loadOnHost(own, options.threads);
  if (!arguments)
    return arguments.takeError();
  return checkAgainstReference(
      layer.getSource(), function.getName(), getViews(*arguments),
      getViews(function.pickResults(results)), getViews(*selections));
}

Error moe::checkResults(const Layer &layer, const Bindings &bindings,
                        const ExecutionOptions &options,
                        ArrayRef<Tensor> results, raw_ostream &report) {
  const Step &step = layer.getStep();
  for (const Step::Function &function : step.functions) {
    Expected<Verdict> verdict =
        judge(layer, function, bindings, options, results);
    if (!verdict)
      return verdict.takeError();
    if (step.hasSeveralFunctions())
      report << '@' << function.getName() << '\n';
    report << verdict->summary;
    report.flush();
    if (!verdict->passed)
      return makeError("the results do not match the reference");
  }
  return Error::success();
}
