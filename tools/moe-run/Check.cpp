// Judges a run by the reference. Each step loads the arguments anew, in the
// layout that it needs, so that they are never in memory twice.

#include "Check.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Reference/Reference.h"

using namespace llvm;
using namespace moe;

/// The ids that the layer selects on its target.
static Expected<Tensors> findSelections(const Layer &layer,
                                        const Bindings &bindings,
                                        const ExecutionOptions &options) {
  auto source = buildProbe(layer.getSource(), layer.getInfo().name);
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
  Tensors tensors;
  for (const Binding &binding : bindings.arguments)
    tensors.emplace_back(hostDevice, binding.dtype, binding.shape);
  if (Error error = allocateAll(to_vector(make_pointer_range(tensors))))
    return error;
  Loader loader(threads);
  for (auto [binding, tensor] : zip_equal(bindings.arguments, tensors))
    if (Error error = loader.load(binding, tensor))
      return error;
  return tensors;
}

Error moe::checkResults(const Layer &layer, const Bindings &bindings,
                        const ExecutionOptions &options,
                        ArrayRef<Tensor> results, raw_ostream &report) {
  Expected<Tensors> selections = findSelections(layer, bindings, options);
  if (!selections)
    return selections.takeError();
  Expected<Tensors> arguments = loadOnHost(bindings, options.threads);
  if (!arguments)
    return arguments.takeError();
  Expected<Verdict> verdict = checkAgainstReference(
      layer.getSource(), layer.getInfo().name, getViews(*arguments),
      getViews(results), getViews(*selections));
  if (!verdict)
    return verdict.takeError();
  report << verdict->summary;
  report.flush();
  if (!verdict->passed)
    return makeError("the results do not match the reference");
  return Error::success();
}
