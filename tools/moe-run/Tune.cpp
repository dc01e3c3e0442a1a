// Sets a tuner to work, and saves and reports what it finds.

#include "Tune.h"
#include "Check.h"
#include "Tuner.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

using namespace llvm;
using namespace moe;
using namespace std::chrono_literals;

/// A file that is missing has no choices, if it can be created.
static Expected<Tuning> readForUpdate(StringRef path) {
  if (sys::fs::exists(path))
    return Tuning::read(path);
  StringRef folder = sys::path::parent_path(path);
  if (std::error_code code = sys::fs::access(folder.empty() ? "." : folder,
                                             sys::fs::AccessMode::Write))
    return makeError("cannot write '{0}': {1}", path, code.message());
  return Tuning();
}

static Error addToFile(StringRef path, const Tuning &found) {
  Expected<Tuning> tuning = readForUpdate(path);
  if (!tuning)
    return tuning.takeError();
  for (const PlanChoice &choice : found.choices) {
    erase_if(tuning->choices, [&](const PlanChoice &old) {
      return old.stage == choice.stage && old.rows == choice.rows;
    });
    tuning->choices.push_back(choice);
  }
  return writeWholeFile(path,
                        [&](raw_ostream &out) { out << tuning->print(); });
}

static Expected<std::vector<Candidates>>
findCandidates(const Layer &layer, const Bindings &bindings, StringRef target) {
  const Step &step = layer.getStep();
  Tensors arguments = bindings.plan();
  Expected<Tensors> results = step.planResults(arguments, hostDevice);
  if (!results)
    return results.takeError();
  std::vector<Candidates> stages;
  for (const Step::Function &function : step.functions) {
    SmallVector<int64_t> rows;
    for (const DLTensor &input :
         function.pickInputs(getViews(arguments), getViews(*results)))
      rows.push_back(input.ndim == 0 ? 0 : input.shape[0]);
    auto own =
        listCandidates(layer.getSource(), target, function.getName(), rows);
    if (failed(own))
      return makeError("cannot list the plans for target '{0}'", target);
    append_range(stages, *own);
  }
  if (stages.empty())
    return makeError("'{0}' has no plans to choose from on {1}; only matmuls "
                     "on cuda:sm_90a have",
                     layer.getName(), target);
  if (any_of(stages, [](const Candidates &stage) { return stage.rows < 1; }))
    return makeError("--tune needs at least one token");
  return stages;
}

static StringRef getName(Trial::Status status) {
  switch (status) {
  case Trial::Status::NotRun:
    return "not run";
  case Trial::Status::Excluded:
    return "excluded";
  case Trial::Status::Passed:
    return "passed";
  case Trial::Status::Rejected:
    return "rejected";
  case Trial::Status::Faulted:
    return "faulted";
  }
  llvm_unreachable("the switch covers every status");
}

static void writeTrial(json::OStream &out, const Trial &trial) {
  out.object([&] {
    out.attribute("plan", trial.plan);
    out.attribute("status", getName(trial.status));
    if (!trial.reason.empty())
      out.attribute("reason", trial.reason);
    if (trial.timing)
      trial.timing->writeAttributes(out);
  });
}

static void writeStage(json::OStream &out, const StageTrials &stage) {
  const Trial *best = stage.findBest();
  out.object([&] {
    out.attribute("stage", stage.stage);
    out.attribute("rows", stage.rows);
    out.attribute("default", stage.trials.front().plan);
    out.attribute("best", best ? json::Value(best->plan) : nullptr);
    out.attributeArray("plans", [&] {
      for (const Trial &trial : stage.trials)
        writeTrial(out, trial);
    });
  });
}

namespace {
/// One run of --tune.
struct TuningRun {
  Error measure();
  Tuning getBestChoices() const;
  Error check(const Tuning &tuning) const;
  Error measureAndSave();
  void writeJson(std::optional<std::string> failure) const;

  const Layer &layer;
  const Bindings &bindings;
  const ExecutionOptions &executionOptions;
  const TuneOptions &options;
  std::vector<Candidates> candidates;
  moe::Timer timer;

  raw_ostream &table = options.benchmark.json ? errs() : outs();
  std::vector<StageTrials> stages =
      planTrials(candidates, options.excludedPlans);
  std::optional<double> tunedMilliseconds, defaultMilliseconds;
};
} // namespace

Error TuningRun::measure() {
  auto execution = Execution::prepare(layer, bindings, executionOptions);
  if (!execution)
    return execution.takeError();
  auto compiler = [&](StringRef source, const Tuning &tuning) {
    return compileApart(source, {options.target, tuning});
  };
  Tuner tuner(layer, **execution, timer, compiler, executionOptions.threads,
              table);
  if (Error error = tuner.runTrials(stages))
    return error;
  // The first stage was tuned last, with the best plans in all others.
  tunedMilliseconds = stages.front().findBest()->timing->median;
  Expected<std::optional<Timing>> defaults = tuner.timeDefaults(stages);
  if (!defaults)
    return defaults.takeError();
  table << formatv("the layer on {0}: {1:F4} ms tuned", timer.getDeviceName(),
                   *tunedMilliseconds);
  if (*defaults) {
    defaultMilliseconds = (*defaults)->median;
    table << formatv(", {0:F4} ms with the cost model's plans",
                     *defaultMilliseconds);
  }
  table << '\n';
  return Error::success();
}

/// Stages with one description may still differ in their rows.
Tuning TuningRun::getBestChoices() const {
  Tuning tuning;
  for (const StageTrials &tuned : stages)
    for (const Candidates &stage : candidates)
      if (stage.stage == tuned.stage)
        tuning.choices.push_back({stage.stage, stage.rows,
                                  tuned.findBest()->plan,
                                  timer.getDeviceName().str()});
  return tuning;
}

Error TuningRun::check(const Tuning &tuning) const {
  Expected<Layer> tuned =
      layer.compileSibling(layer.getSource(), {options.target, tuning});
  if (!tuned)
    return tuned.takeError();
  Expected<Tensors> results = runOnce(*tuned, bindings, executionOptions);
  if (!results)
    return results.takeError();
  return checkResults(*tuned, bindings, executionOptions, *results, table);
}

Error TuningRun::measureAndSave() {
  if (Error error = measure())
    return error;
  Tuning best = getBestChoices();
  if (options.check)
    if (Error error = check(best))
      return error;
  return addToFile(options.path, best);
}

void TuningRun::writeJson(std::optional<std::string> failure) const {
  json::OStream out(outs());
  out.object([&] {
    out.attribute("version", 1);
    out.attribute("tokens", bindings.tokens);
    out.attribute("target", options.target);
    out.attribute("device", timer.getDeviceName());
    out.attribute("emulated", timer.isEmulated());
    out.attribute("graph", executionOptions.graph);
    out.attribute("error", failure);
    out.attribute("tuned_ms", tunedMilliseconds);
    out.attribute("default_ms", defaultMilliseconds);
    out.attributeArray("stages", [&] {
      for (const StageTrials &stage : stages)
        writeStage(out, stage);
    });
  });
  outs() << '\n';
}

Error moe::tune(const Layer &layer, const Bindings &bindings,
                ExecutionOptions executionOptions, const TuneOptions &options) {
  if (is_contained(options.excludedPlans, generalPlan))
    return makeError("the plan '{0}' cannot be excluded, since the others are "
                     "compared with it",
                     generalPlan);
  // A bad file should show before the minutes that tuning takes.
  if (Error error = readForUpdate(options.path).takeError())
    return error;
  auto candidates = findCandidates(layer, bindings, options.target);
  if (!candidates)
    return candidates.takeError();
  auto timer =
      Timer::create(layer.getDevice(), {options.benchmark.repeat, 200ms,
                                        executionOptions.threads});
  if (!timer)
    return timer.takeError();

  executionOptions.poison = true;
  TuningRun run{layer,
                bindings,
                executionOptions,
                options,
                std::move(*candidates),
                std::move(*timer)};
  std::optional<std::string> failure;
  if (Error error = run.measureAndSave())
    failure = toString(std::move(error));
  if (options.benchmark.json)
    run.writeJson(failure);
  return failure ? makeError("{0}", *failure) : Error::success();
}
