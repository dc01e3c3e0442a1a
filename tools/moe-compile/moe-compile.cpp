// Compiles a layer ahead of time.

#include "ProgramOptions.h"
#include "moe/Driver/IRFile.h"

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
  cl::opt<std::string> input{cl::Positional, cl::Required, cl::cat(category),
                             cl::desc("<layer.mlir, or - for standard input>")};
  cl::opt<std::string> output{
      "o", cl::init("-"), cl::value_desc("file"), cl::cat(category),
      cl::desc("Where to write; by default, standard output")};
  cl::opt<std::string> target{
      "target", cl::init("cpu"), cl::value_desc("target"), cl::cat(category),
      cl::desc(
          "cpu (the default), cpu:ISA, cuda (the GPU present) or cuda:sm_NN")};
  cl::opt<std::string> tuning{"tuning", cl::value_desc("file"),
                              cl::cat(category),
                              cl::desc("Plans that moe-run --tune has chosen")};
  cl::opt<Output> kind{
      "emit", cl::init(Output::SharedObject), cl::cat(category),
      cl::desc("What to write"),
      cl::values(clEnumValN(Output::SharedObject, "module",
                            "A module for the runtime (the default)"),
                 clEnumValN(Output::LLVM, "llvm", "LLVM IR"),
                 clEnumValN(Output::PTX, "ptx", "The kernels' PTX"),
                 clEnumValN(Output::Plan, "plan", "Each stage and its plans"))};
  cl::opt<std::string> function{
      "function", cl::value_desc("name"), cl::cat(category),
      cl::desc("The function that --grad takes, if there are several")};
  ProgramOptions program{category};
};
} // namespace

Error Options::validate() const {
  // An unset shell variable must not turn into a default.
  for (const auto *option : {&tuning, &function})
    if (option->getNumOccurrences() && option->empty())
      return makeError("--{0} is empty", option->ArgStr);
  if (!function.empty() && !program.differentiates())
    return makeError("--function needs --grad");
  if (output == "-" && kind == Output::SharedObject && outs().is_displayed())
    return makeError("a module is binary; name a file for it with -o");
  for (const auto *path : {&input, &tuning})
    if (sys::fs::is_regular_file(*path) && sys::fs::equivalent(*path, output))
      return makeError("the output '{0}' would replace an input",
                       output.getValue());
  return program.validate();
}

static Error compileFile(const Options &options) {
  if (Error error = options.validate())
    return error;
  auto compileOptions = CompileOptions::get(options.target, options.tuning);
  if (!compileOptions)
    return compileOptions.takeError();
  auto contents = readInput(options.input);
  if (!contents)
    return contents.takeError();
  auto file = IRFile::parse(**contents);
  if (!file)
    return file.takeError();
  mlir::ModuleOp module = (*file)->getModule();
  if (Error error = options.program.apply(module, options.function))
    return error;
  auto code = compileOrExplain(module, *compileOptions, options.kind);
  if (!code)
    return code.takeError();
  return writeWholeFile(options.output,
                        [&](raw_ostream &stream) { stream << *code; });
}

namespace moe {
int compileMain(int argc, char **argv) {
  InitLLVM initLLVM(argc, argv);
  Options options;
  cl::HideUnrelatedOptions(options.category);
  cl::ParseCommandLineOptions(argc, argv, "Compiles MoE layers\n");
  return reportAndGetStatus("moe-compile", compileFile(options));
}
} // namespace moe
