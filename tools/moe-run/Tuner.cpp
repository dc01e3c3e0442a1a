// Tries one stage's plans at a time, so that only that plan can be to blame for
// a wrong result or a fault.

#include "Tuner.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Reference/Reference.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringSet.h"

using namespace llvm;
using namespace moe;

const Trial *StageTrials::findBest() const {
  const Trial *best = nullptr;
  for (const Trial &trial : trials)
    if (trial.timing && (!best || trial.timing->median < best->timing->median))
      best = &trial;
  return best;
}

std::vector<StageTrials> moe::planTrials(ArrayRef<Candidates> stages,
                                         ArrayRef<std::string> excludedPlans) {
  std::vector<StageTrials> planned;
  StringSet<> seen;
  for (const Candidates &stage : stages) {
    if (!seen.insert(stage.stage).second)
      continue;
    planned.push_back({stage.stage, stage.rows});
    std::vector<Trial> &trials = planned.back().trials;
    for (const Candidates::Plan &plan : stage.plans)
      trials.push_back({plan.name, is_contained(excludedPlans, plan.name)
                                       ? Trial::Status::Excluded
                                       : Trial::Status::NotRun});
    if (none_of(trials, [](Trial &trial) { return trial.plan == generalPlan; }))
      trials.push_back({generalPlan.str()});
  }
  return planned;
}

static Tuning withPlan(Tuning tuning, StringRef stage, StringRef plan) {
  for (PlanChoice &choice : tuning.choices)
    if (choice.stage == stage)
      choice.plan = plan;
  return tuning;
}

static std::string print(mlir::ModuleOp module) {
  std::string text;
  raw_string_ostream(text) << module;
  return text;
}

Expected<Layer> Tuner::build(mlir::ModuleOp source, StringRef text,
                             const Tuning &tuning) const {
  Expected<std::string> bytes = compiler(text, tuning);
  if (!bytes)
    return bytes.takeError();
  return layer.loadSibling(source, *bytes);
}

Expected<Layer> Tuner::build(mlir::ModuleOp source,
                             const Tuning &tuning) const {
  return build(source, print(source), tuning);
}

Expected<Tensors> Tuner::start(const Layer &variant) {
  if (Error error = execution.switchTo(variant))
    return error;
  return execution.runForResults();
}

static bool haveSameBits(ArrayRef<Tensor> left, ArrayRef<Tensor> right) {
  return equal(left, right, [](const Tensor &a, const Tensor &b) {
    return StringRef(a.getData(), a.getNumBytes()) ==
           StringRef(b.getData(), b.getNumBytes());
  });
}

/// Whether `tuning` selects other ids than the baseline, from matching keys.
Expected<bool> Tuner::differsAtNearTies(const Tuning &tuning) {
  // Later functions take the first one's selections as saved tensors.
  StringRef name = layer.getName();
  auto source = buildProbe(layer.getSource(), name, /*withKeys=*/true);
  if (!source)
    return source.takeError();
  if (!*source)
    return false;
  auto probe = [&](const Tuning &choices) -> Expected<Tensors> {
    Expected<Layer> variant = build(**source, choices);
    return variant ? start(*variant) : variant.takeError();
  };
  Tensors ours, theirs;
  if (Error error = probe(tuning).moveInto(ours))
    return error;
  if (Error error = probe(baseline).moveInto(theirs))
    return error;
  auto verdicts = compareRuns(**source, name, getViews(ours), getViews(theirs));
  if (!verdicts)
    return verdicts.takeError();
  // Each selection has its keys, then its ids. After the first that differs,
  // nothing has to match.
  auto first = find_if(*verdicts, [](Verdict &v) { return !v.passed; });
  return first != verdicts->end() && (first - verdicts->begin()) % 2 == 1;
}

Error Tuner::compare(ArrayRef<Tensor> results, const Tuning &tuning) {
  if (haveSameBits(results, *expected))
    return Error::success();
  std::vector<Verdict> verdicts;
  for (const Step::Function &function : layer.getStep().functions) {
    auto own = compareRuns(layer.getSource(), function.getName(),
                           getViews(function.pickResults(results)),
                           getViews(function.pickResults<Tensor>(*expected)));
    if (!own)
      return own.takeError();
    append_range(verdicts, *own);
  }
  auto wrong = find_if(verdicts, [](Verdict &v) { return !v.passed; });
  if (wrong == verdicts.end())
    return Error::success();
  Expected<bool> isExcused = differsAtNearTies(tuning);
  if (!isExcused)
    return isExcused.takeError();
  return *isExcused ? Error::success()
                    : makeError("{0}", StringRef(wrong->summary).rtrim());
}

Expected<Timing> Tuner::checkAndTime(Expected<Layer> variant,
                                     const Tuning &tuning) {
  if (!variant)
    return variant.takeError();
  Expected<Tensors> results = start(*variant);
  if (!results)
    return results.takeError();
  if (expected) {
    if (Error error = compare(*results, tuning))
      return error;
    // The comparison may have run probes.
    if (Error error = execution.switchTo(*variant))
      return error;
  }
  Expected<Timing> timing = timer.measure(execution);
  if (!timing)
    return timing.takeError();

  // Catches races, and flags in the workspace that outlive a run.
  if (Error error = execution.rewind())
    return error;
  Expected<Tensors> again = execution.runForResults();
  if (!again)
    return again.takeError();
  if (!haveSameBits(*again, *results))
    return makeError("a later run on the same inputs gave other results");
  if (!expected)
    expected = std::move(*results);
  return timing;
}

static void printSummary(const StageTrials &stage, raw_ostream &table) {
  const Trial &best = *stage.findBest(), &modelled = stage.trials.front();
  table << formatv("  best: {0}; the cost model's: {1}", best.plan,
                   modelled.plan);
  if (modelled.timing && &modelled != &best)
    table << formatv(", which makes the layer {0:P1} slower",
                     modelled.timing->median / best.timing->median - 1);
  table << '\n';
}

Error Tuner::runTrials(StageTrials &stage) {
  struct Job {
    Trial *trial;
    Tuning tuning;
    std::optional<Expected<Layer>> variant;
  };
  std::vector<Job> jobs;
  size_t width = 0;
  for (Trial &trial : stage.trials) {
    if (trial.status == Trial::Status::Excluded)
      continue;
    // The general plan goes first, to give the expected results.
    jobs.insert(trial.plan == generalPlan ? jobs.begin() : jobs.end(),
                {&trial, withPlan(baseline, stage.stage, trial.plan)});
    width = std::max(width, trial.plan.size());
  }

  table << formatv("{0}, on {1} rows\n", stage.stage, stage.rows);
  std::string text = print(layer.getSource());
  DefaultThreadPool pool(hardware_concurrency(threads));
  for (Job &job : jobs)
    pool.async([&] {
      job.variant.emplace(build(layer.getSource(), text, job.tuning));
    });
  pool.wait();
  scope_exit dropUntried([&] {
    for (Job &job : jobs)
      consumeError(job.variant->takeError());
  });

  expected.reset();
  for (auto &[trial, tuning, variant] : jobs) {
    // Before it runs, in case it hangs.
    (table << "  " << left_justify(trial->plan, width)).flush();
    Error error =
        checkAndTime(std::move(*variant), tuning).moveInto(trial->timing);
    if (!error) {
      trial->status = Trial::Status::Passed;
      table << formatv("{0,12:F4} ms\n", trial->timing->median);
      continue;
    }
    trial->reason = toString(std::move(error));
    // After a kernel's fault, every call of the driver fails.
    bool hasFaulted =
        errorToBool(toError(moeDeviceSynchronize(layer.getDevice(), nullptr)));
    trial->status =
        hasFaulted ? Trial::Status::Faulted : Trial::Status::Rejected;
    StringRef verb = hasFaulted ? "faulted" : "rejected";
    (table << formatv("  {0}: {1}\n", verb, trial->reason)).flush();
    if (trial->plan == generalPlan)
      return makeError("the layer fails with the plan '{0}' for {1}: {2}",
                       trial->plan, stage.stage, trial->reason);
    if (hasFaulted)
      return makeError("the plan '{0}' for {1} faulted on the GPU; tune again "
                       "with --exclude-plan '{0}'",
                       trial->plan, stage.stage);
  }
  printSummary(stage, table);
  return Error::success();
}

Error Tuner::runTrials(MutableArrayRef<StageTrials> stages) {
  baseline = {};
  // A choice without rows compiles only that plan's kernel.
  for (const StageTrials &stage : stages)
    baseline.choices.push_back(
        {.stage = stage.stage, .plan = generalPlan.str()});
  // A plan may take over the next stage, and has to beat that one's best.
  for (StageTrials &stage : reverse(stages)) {
    if (Error error = runTrials(stage))
      return error;
    baseline = withPlan(baseline, stage.stage, stage.findBest()->plan);
  }
  return Error::success();
}

Expected<std::optional<Timing>>
Tuner::timeDefaults(ArrayRef<StageTrials> stages) {
  Tuning defaults = baseline;
  bool areBest = true;
  for (const StageTrials &stage : stages) {
    const Trial &modelled = stage.trials.front();
    if (!modelled.timing)
      return std::nullopt;
    defaults = withPlan(defaults, stage.stage, modelled.plan);
    areBest &= &modelled == stage.findBest();
  }
  if (areBest)
    return stages.front().trials.front().timing;
  Expected<Layer> variant = build(layer.getSource(), defaults);
  if (!variant)
    return variant.takeError();
  if (Error error = execution.switchTo(*variant))
    return error;
  return timer.measure(execution);
}
