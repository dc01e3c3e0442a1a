// Runs, checks, times and tunes a layer.

#include "Benchmark.h"
#include "Binder.h"
#include "Check.h"
#include "ExpertLoad.h"
#include "Host.h"
#include "Results.h"
#include "ShardCheck.h"
#include "Tune.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"

using namespace llvm;
using namespace moe;

namespace {
struct Options {
  Error validate() const;

  cl::OptionCategory category{"Options"};
  cl::opt<std::string> layer{cl::Positional, cl::Required, cl::cat(category),
                             cl::desc("<layer.mlir or layer.so>")};
  cl::opt<std::string> target{
      "target", cl::value_desc("target"), cl::cat(category),
      cl::desc(
          "cpu (the default), cpu:ISA, cuda (the GPU present) or cuda:sm_NN")};
  cl::opt<std::string> tuning{
      "tuning", cl::value_desc("file"), cl::cat(category),
      cl::desc("Compile with the plans that --tune has chosen")};
  cl::opt<std::string> function{
      "function", cl::value_desc("name"), cl::cat(category),
      cl::desc("One function to run alone, or the one that --grad takes")};
  cl::opt<std::string> weights{
      "weights", cl::value_desc("path"), cl::cat(category),
      cl::desc("A checkpoint's folder, or a safetensors file")};
  cl::opt<std::string> inputs{
      "inputs", cl::value_desc("file"), cl::cat(category),
      cl::desc("A safetensors file, searched before the weights")};
  cl::opt<std::string> output{
      "output", cl::value_desc("file"), cl::cat(category),
      cl::desc("The safetensors file to write the results to")};
  cl::opt<bool> random{"random", cl::cat(category),
                       cl::desc("Generate the tensors that no file holds")};
  cl::opt<int64_t> tokens{"tokens", cl::value_desc("N"), cl::cat(category),
                          cl::desc("The number of random tokens")};
  cl::opt<uint64_t> seed{"seed", cl::value_desc("N"), cl::cat(category),
                         cl::desc("The seed of --random; 0 by default")};
  cl::opt<int> threads{
      "threads", cl::value_desc("N"), cl::cat(category),
      cl::desc("CPU threads; by default OMP_NUM_THREADS, or one a core")};
  cl::opt<bool> inPlace{"in-place", cl::cat(category),
                        cl::desc("Use the weights without packing them")};
  cl::opt<bool> check{"check", cl::cat(category),
                      cl::desc("Compare the results with the reference")};
  cl::opt<bool> benchmark{"benchmark", cl::cat(category),
                          cl::desc("Time the layer")};
  cl::opt<bool> graph{"graph", cl::cat(category),
                      cl::desc("Run by replaying a CUDA graph")};
  cl::opt<std::string> tune{
      "tune", cl::value_desc("file"), cl::cat(category),
      cl::desc("Time each stage's plans, and add the best to this file")};
  cl::list<std::string> excludedPlans{
      "exclude-plan", cl::value_desc("name"), cl::cat(category),
      cl::desc("A plan for --tune to leave out")};
  cl::opt<unsigned> repeat{
      "repeat", cl::value_desc("N"), cl::cat(category),
      cl::desc("The runs to time; by default, about a second of them")};
  cl::opt<bool> json{"json", cl::cat(category),
                     cl::desc("Print the times as one JSON object")};
  cl::opt<std::string> timeline{
      "timeline", cl::value_desc("file"), cl::cat(category),
      cl::desc("Write what ran when, for Perfetto, and print the load")};
  cl::opt<bool> load{"load", cl::cat(category),
                     cl::desc("Print the rows of each expert and rank")};
  cl::list<int64_t> shardTokens{
      "shard-tokens", cl::CommaSeparated, cl::value_desc("N,N,..."),
      cl::cat(category),
      cl::desc("The tokens of each shard; by default, an even split")};
  cl::opt<int64_t> receiveRows{
      "receive-rows", cl::value_desc("N"), cl::cat(category),
      cl::desc("The most rows that may reach a rank; by default, enough")};
  cl::opt<double> timeout{
      "timeout", cl::init(MOE_DEFAULT_TIMEOUT), cl::value_desc("seconds"),
      cl::cat(category),
      cl::desc("The longest wait for another rank; 300 by default")};
  ProgramOptions program{category};
};
} // namespace

Error Options::validate() const {
  bool isTuning = tune.getNumOccurrences();
  std::tuple<const cl::Option &, bool, StringRef> requirements[] = {
      {tokens, random, "--random"},
      {seed, random, "--random"},
      {repeat, benchmark || isTuning, "--benchmark or --tune"},
      {json, benchmark || isTuning, "--benchmark or --tune"},
      {excludedPlans, isTuning, "--tune"}};
  for (auto [option, isMet, needed] : requirements)
    if (option.getNumOccurrences() && !isMet)
      return makeError("--{0} needs {1}", option.ArgStr, needed);
  for (const cl::Option *option : std::initializer_list<const cl::Option *>{
           &tuning, &output, &benchmark, &timeline, &load})
    if (isTuning && option->getNumOccurrences())
      return makeError("--tune cannot go with --{0}", option->ArgStr);
  // An unset shell variable must not turn into a default.
  for (const auto *option : {&target, &tuning, &tune, &function, &weights,
                             &inputs, &output, &timeline})
    if (option->getNumOccurrences() && option->empty())
      return makeError("--{0} is empty", option->ArgStr);
  if (tokens < 0)
    return makeError("--tokens is {0}, but cannot be negative",
                     tokens.getValue());
  for (int64_t count : shardTokens)
    if (count < 0 || count > INT32_MAX)
      return makeError("--shard-tokens has {0}, but each must be from 0 to {1}",
                       count, INT32_MAX);
  if (receiveRows < 0)
    return makeError("--receive-rows is {0}, but cannot be negative",
                     receiveRows.getValue());
  if (threads.getNumOccurrences() && (threads < 1 || threads > MOE_MAX_THREADS))
    return makeError("--threads is {0}, but must be from 1 to {1}",
                     threads.getValue(), MOE_MAX_THREADS);
  if (repeat.getNumOccurrences() && repeat == 0)
    return makeError("--repeat must be at least 1");
  if (json && output == "-")
    return makeError("--json and --output cannot share standard output");
  for (const auto *option : {&tune, &timeline})
    if (*option == "-")
      return makeError("--{0} needs a file, not standard output",
                       option->ArgStr);
  if (!timeline.empty() && timeline == output)
    return makeError("--timeline and --output cannot share a file");
  for (const auto *written : {&output, &timeline})
    for (const auto *option : {&layer, &tuning, &weights, &inputs})
      if (sys::fs::is_regular_file(*option) &&
          sys::fs::equivalent(*option, *written))
        return makeError("--{0} would replace '{1}'", written->ArgStr,
                         option->getValue());
  return program.validate();
}

static Error writeResults(const Options &options, const Layer &layer,
                          const Bindings &bindings, ArrayRef<Tensor> results,
                          raw_ostream &report) {
  std::vector<NamedTensor> named =
      nameResults(layer.getStep(), bindings, results);
  if (!options.output.empty())
    return writeSafetensors(options.output, unstack(named));
  if (!options.check)
    for (const NamedTensor &result : named)
      report << formatv("{0}: {1} {2}\n", result.name,
                        getDTypeName(result.dtype), formatShape(result.shape));
  return Error::success();
}

/// Runs once, and checks, saves or describes the results.
static Error produceResults(const Options &options, const Layer &layer,
                            const Bindings &bindings,
                            const ExecutionOptions &execution,
                            raw_ostream &report) {
  Expected<Tensors> own = runOnce(layer, bindings, execution);
  if (!own)
    return own.takeError();
  Expected<Tensors> results = gatherResults(layer, bindings, std::move(*own));
  if (!results)
    return results.takeError();
  auto check = layer.getTeam().getSize() > 1 ? checkShards : checkResults;
  return layer.getTeam().runOnRoot([&]() -> Error {
    if (options.check)
      if (Error error = check(layer, bindings, execution, *results, report))
        return error;
    return writeResults(options, layer, bindings, *results, report);
  });
}

/// Writes the timeline and prints the load.
static Error observe(const Options &options, const Layer &layer,
                     const Bindings &bindings,
                     const ExecutionOptions &execution, raw_ostream &report) {
  Expected<Timeline> timeline = recordTimeline(layer, bindings, execution);
  if (!timeline)
    return timeline.takeError();
  if (Error error = printExpertLoad(layer, *timeline, report))
    return error;
  if (options.timeline.empty())
    return Error::success();
  return writeTimeline(layer, *timeline, options.timeline);
}

static Error checkOptionsFit(const Options &options, const Layer &layer) {
  if (options.graph && layer.getDevice().device_type != kDLCUDA)
    return makeError("--graph needs a CUDA target, but the target is {0}",
                     layer.getTarget());
  if (layer.getTeam().getSize() == 1)
    return Error::success();
  if (!options.tune.empty())
    return makeError("--tune runs on one rank only");
  return options.check ? expectCheckable(layer) : Error::success();
}

static Error runLayer(const Options &options, const Layer &layer,
                      const Bindings &bindings) {
  Expected<int> threads = chooseThreads(layer.getTeam());
  if (!threads)
    return threads.takeError();
  ExecutionOptions execution{.threads =
                                 options.threads ? options.threads : *threads,
                             .inPlace = options.inPlace,
                             .poison = options.check,
                             .graph = options.graph};
  if (options.receiveRows.getNumOccurrences())
    execution.receiveRows = options.receiveRows;
  BenchmarkOptions benchmark{options.repeat, options.json};
  if (!options.tune.empty()) {
    // With `cuda`, a portable module's source is tuned for the GPU present.
    StringRef target = options.target == "cuda" ? "cuda" : layer.getTarget();
    return tune(layer, bindings, execution,
                {options.tune,
                 resolveTarget(target),
                 {options.excludedPlans.begin(), options.excludedPlans.end()},
                 options.check,
                 benchmark});
  }

  auto getReport = [&](bool isOutputTaken) -> raw_ostream & {
    return !layer.getTeam().isRoot() ? nulls()
           : isOutputTaken           ? errs()
                                     : outs();
  };
  raw_ostream &report = getReport(options.output == "-" || options.json);
  bool observes = options.load || !options.timeline.empty();
  if (options.check || !options.output.empty() ||
      !(options.benchmark || observes))
    if (Error error =
            produceResults(options, layer, bindings, execution, report))
      return error;
  if (observes)
    if (Error error = observe(options, layer, bindings, execution, report))
      return error;
  if (!options.benchmark)
    return Error::success();
  return runBenchmark(layer, bindings, execution, benchmark,
                      getReport(options.output == "-"));
}

/// It comes before all else that can fail, so that errors are printed once.
static Error joinIfLaunched(const Options &options, Team &team) {
  if (!(options.timeout > 0 && std::isfinite(options.timeout)))
    return makeError("--timeout must be a positive number of seconds");
  Expected<bool> isLaunched = Team::isLaunched();
  if (!isLaunched || !*isLaunched)
    return isLaunched.takeError();
  auto deviceType = Layer::findDeviceType(options.layer, options.target);
  if (!deviceType)
    return deviceType.takeError();
  if (Error error = team.join(*deviceType, options.timeout))
    return error;
  if (options.layer == "-")
    return makeError("several ranks cannot read standard input; name a file");
  return Error::success();
}

static Error run(const Options &options, Team &team) {
  if (Error error = joinIfLaunched(options, team))
    return error;
  if (Error error = options.validate())
    return error;
  auto contents = readInput(options.layer);
  if (!contents)
    return contents.takeError();
  Expected<Layer> layer =
      Layer::open(**contents, {options.target, options.tuning, options.function,
                               &options.program, &team});
  if (!layer)
    return layer.takeError();
  if (Error error = checkOptionsFit(options, *layer))
    return error;
  BindingOptions sources{
      options.inputs, options.weights,
      options.random, std::nullopt,
      options.seed,   {options.shardTokens.begin(), options.shardTokens.end()}};
  if (options.tokens.getNumOccurrences())
    sources.tokens = options.tokens;
  Expected<Bindings> bindings = bindArguments(*layer, sources);
  if (!bindings)
    return bindings.takeError();
  return runLayer(options, *layer, *bindings);
}

namespace moe {
int runMain(int argc, char **argv) {
  InitLLVM initLLVM(argc, argv);
  // LLVM's link-time optimiser, which is never used here, has taken the name.
  if (cl::Option *taken = cl::getRegisteredOptions().lookup("threads"))
    taken->removeArgument();
  Options options;
  cl::HideUnrelatedOptions(options.category);
  cl::ParseCommandLineOptions(argc, argv, "Runs an MoE layer\n");
  Team team;
  return team.finish(run(options, team));
}
} // namespace moe
