// Runs, checks, times and tunes a layer.

#include "Benchmark.h"
#include "Check.h"
#include "Results.h"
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
  GradientOptions gradients{category};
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
  for (const cl::Option *option :
       std::initializer_list<const cl::Option *>{&tuning, &output, &benchmark})
    if (isTuning && option->getNumOccurrences())
      return makeError("--tune cannot go with --{0}", option->ArgStr);
  // An unset shell variable must not turn into a default.
  for (const auto *option :
       {&target, &tuning, &tune, &function, &weights, &inputs, &output})
    if (option->getNumOccurrences() && option->empty())
      return makeError("--{0} is empty", option->ArgStr);
  if (tokens < 0)
    return makeError("--tokens is {0}, but cannot be negative",
                     tokens.getValue());
  if (threads.getNumOccurrences() && (threads < 1 || threads > MOE_MAX_THREADS))
    return makeError("--threads is {0}, but must be from 1 to {1}",
                     threads.getValue(), MOE_MAX_THREADS);
  if (repeat.getNumOccurrences() && repeat == 0)
    return makeError("--repeat must be at least 1");
  if (json && output == "-")
    return makeError("--json and --output cannot share standard output");
  if (tune == "-")
    return makeError("--tune needs a file, not standard output");
  for (const auto *option : {&layer, &tuning, &weights, &inputs})
    if (sys::fs::is_regular_file(*option) &&
        sys::fs::equivalent(*option, output))
      return makeError("--output would replace '{0}'", option->getValue());
  return gradients.validate();
}

/// Runs once, and checks, saves or describes the results.
static Error produceResults(const Options &options, const Layer &layer,
                            const Bindings &bindings,
                            const ExecutionOptions &execution,
                            raw_ostream &report) {
  Expected<Tensors> results = runOnce(layer, bindings, execution);
  if (!results)
    return results.takeError();
  if (options.check)
    if (Error error =
            checkResults(layer, bindings, execution, *results, report))
      return error;

  std::vector<NamedTensor> named =
      nameResults(layer.getStep(), bindings, *results);
  if (!options.output.empty())
    return writeSafetensors(options.output, unstack(named));
  if (!options.check)
    for (const NamedTensor &result : named)
      report << formatv("{0}: {1} {2}\n", result.name,
                        getDTypeName(result.dtype), formatShape(result.shape));
  return Error::success();
}

static Error run(const Options &options) {
  if (Error error = options.validate())
    return error;
  auto contents = readInput(options.layer);
  if (!contents)
    return contents.takeError();
  Expected<Layer> layer =
      Layer::open(**contents, {options.target, options.tuning, options.function,
                               &options.gradients});
  if (!layer)
    return layer.takeError();
  if (options.graph && layer->getDevice().device_type != kDLCUDA)
    return makeError("--graph needs a CUDA target, but the target is {0}",
                     layer->getTarget());
  BindingOptions sources{options.inputs, options.weights, options.random,
                         std::nullopt, options.seed};
  if (options.tokens.getNumOccurrences())
    sources.tokens = options.tokens;
  Expected<Bindings> bindings = bindArguments(*layer, sources);
  if (!bindings)
    return bindings.takeError();

  ExecutionOptions execution{
      .threads = options.threads ? options.threads : moeGetDefaultThreads(),
      .inPlace = options.inPlace,
      .poison = options.check,
      .graph = options.graph};
  BenchmarkOptions benchmark{options.repeat, options.json};
  if (!options.tune.empty()) {
    // With `cuda`, a portable module's source is tuned for the GPU present.
    StringRef target = options.target == "cuda" ? "cuda" : layer->getTarget();
    return tune(*layer, *bindings, execution,
                {options.tune,
                 resolveTarget(target),
                 {options.excludedPlans.begin(), options.excludedPlans.end()},
                 options.check,
                 benchmark});
  }
  raw_ostream &report = options.output == "-" ? errs() : outs();
  if (options.check || !options.output.empty() || !options.benchmark)
    if (Error error = produceResults(options, *layer, *bindings, execution,
                                     options.json ? errs() : report))
      return error;
  if (!options.benchmark)
    return Error::success();
  return runBenchmark(*layer, *bindings, execution, benchmark, report);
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
  return reportAndGetStatus("moe-run", run(options));
}
} // namespace moe
