// Judges many ranks by the original layer, which one rank runs on each shard in
// turn, as capacities and losses need. The reference judges each of those runs.
//
// A compiled run stands between the two because it has the bits of the ranks'
// logits and pre-activations. So it takes the same side at a near-tie, and at a
// kink such as ReLU's.

#include "ShardCheck.h"
#include "Assembly.h"
#include "Check.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Reference/Reference.h"

using namespace llvm;
using namespace moe;

Error moe::expectCheckable(const Layer &layer) {
  if (!layer.getOriginal())
    return makeError("--check needs the layer for one rank, but this IR came "
                     "with its exchanges; give the original with {0}",
                     layer.getGrid().describe());
  return Error::success();
}

/// The placement among ranks that each have a shard, and whole weights.
static MoePlacement uncut(const MoePlacement &placement, StringRef name) {
  bool isSum = getPrimalName(name) && placement.expertAxis >= 0;
  return {isSum ? MoeHoldsPartial : placement.kind, -1, -1, 1};
}

/// The whole `bindings`, as the arguments of `original`.
static Expected<Bindings> rebind(const Bindings &bindings,
                                 const Step &original) {
  Bindings whole = bindings;
  whole.arguments.clear();
  for (const Step::Argument &argument : original.arguments) {
    std::optional<size_t> found = findByName(bindings.arguments, argument.name);
    if (!found)
      return makeError("only the original layer takes '{0}'", argument.name);
    Binding &binding = whole.arguments.emplace_back(bindings.arguments[*found]);
    binding.placement = uncut(binding.placement, binding.name);
  }
  return whole;
}

namespace {
/// What is compared with one result of the original.
struct Comparison {
  /// Both are missing for a saved tensor.
  const Tensor *actual = nullptr;
  std::optional<Assembly> expected;
};
} // namespace

static Expected<std::vector<Comparison>>
planComparisons(const Step &step, const Step &original,
                const Bindings &bindings, ArrayRef<Tensor> results,
                const Grid &shards) {
  std::vector<Comparison> plan(original.results.size());
  for (auto [info, comparison] : zip_equal(original.results, plan)) {
    if (isSavedName(info.name))
      continue;
    std::optional<size_t> found = findByName(step.results, info.name);
    if (!found)
      return makeError("only the original layer gives '{0}'", info.name);
    const Tensor &actual = results[*found];
    comparison.actual = &actual;
    MoePlacement placement = bindings.place(step.results[*found]);
    if (Error error = Assembly::create(actual.getDType(), actual.getShape(),
                                       uncut(placement, info.name), shards)
                          .moveInto(comparison.expected))
      return error;
  }
  return plan;
}

/// The reference's findings are shown only if they are bad.
static Error runShard(const Layer &original, const Bindings &bindings,
                      const ExecutionOptions &options, int shard,
                      MutableArrayRef<Comparison> plan, raw_ostream &report) {
  Expected<Tensors> results = runOnce(original, bindings, options);
  if (!results)
    return results.takeError();
  std::string findings;
  raw_string_ostream stream(findings);
  if (Error error =
          checkResults(original, bindings, options, *results, stream)) {
    report << findings;
    return makeError("shard {0} on one rank: {1}", shard,
                     toString(std::move(error)));
  }
  for (auto [result, comparison] : zip_equal(*results, plan))
    if (comparison.expected)
      if (Error error = comparison.expected->add(shard, result.getBytes()))
        return error;
  return Error::success();
}

static Expected<bool> compare(const Layer &original,
                              const Step::Function &function,
                              MutableArrayRef<Comparison> plan,
                              raw_ostream &report) {
  Tensor nothing(hostDevice, DType::F32, 0);
  Tensors expected;
  std::vector<DLTensor> actual;
  for (Comparison &comparison : plan) {
    actual.push_back((comparison.actual ? *comparison.actual : nothing).view());
    Tensor &whole = expected.emplace_back(hostDevice, DType::F32, 0);
    if (comparison.expected)
      if (Error error =
              std::move(*comparison.expected).finish().moveInto(whole))
        return error;
  }
  auto verdicts = compareRuns(original.getSource(), function.getName(), actual,
                              getViews(expected));
  if (!verdicts)
    return verdicts.takeError();
  for (auto [comparison, verdict] : zip_equal(plan, *verdicts))
    if (comparison.actual)
      report << verdict.summary;
  return all_of(*verdicts, std::mem_fn(&Verdict::passed));
}

Error moe::checkShards(const Layer &layer, const Bindings &bindings,
                       const ExecutionOptions &options,
                       ArrayRef<Tensor> results, raw_ostream &report) {
  Expected<Layer> original =
      layer.compileSibling(layer.getOriginal(), layer.getCompileOptions());
  if (!original)
    return original.takeError();
  const Step &step = original->getStep();
  Grid shards{{layer.getGrid().countShards(), 1, false}};
  Expected<Bindings> whole = rebind(bindings, step);
  if (!whole)
    return whole.takeError();
  auto plan = planComparisons(layer.getStep(), step, bindings, results, shards);
  if (!plan)
    return plan.takeError();
  for (int shard = 0; shard < shards.expert; ++shard)
    if (Error error = runShard(*original, whole->cut(shards, shard),
                               {.threads = options.threads, .poison = true},
                               shard, *plan, report))
      return error;

  report << formatv("one rank matches the reference on each shard, and {0} "
                    "ranks compare with it so:\n",
                    layer.getTeam().getSize());
  bool passed = true;
  for (const Step::Function &function : step.functions) {
    Expected<bool> matches =
        compare(*original, function,
                MutableArrayRef(*plan).slice(function.firstResult,
                                             function.getInfo().numResults),
                report);
    if (!matches)
      return matches.takeError();
    passed &= *matches;
  }
  return passed ? Error::success()
                : makeError("the results do not match those of one rank");
}
