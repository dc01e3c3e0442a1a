// Compiles a layer ahead of time.

#include "IRFile.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"

using namespace llvm;
using namespace moe;

static Error compileFile(StringRef input, StringRef target, StringRef tuning,
                         Output kind, StringRef output) {
  if (output == "-" && kind == Output::SharedObject && outs().is_displayed())
    return makeError("a module is binary; name a file for it with -o");
  for (StringRef path : {input, tuning})
    if (sys::fs::is_regular_file(path) && sys::fs::equivalent(path, output))
      return makeError("the output '{0}' would replace an input", output);
  auto options = CompileOptions::get(target, tuning);
  if (!options)
    return options.takeError();
  auto contents = readInput(input);
  if (!contents)
    return contents.takeError();
  auto file = IRFile::parse(**contents);
  if (!file)
    return file.takeError();
  auto code = compileOrExplain((*file)->getModule(), *options, kind);
  if (!code)
    return code.takeError();
  return writeWholeFile(output, [&](raw_ostream &stream) { stream << *code; });
}

namespace moe {
int compileMain(int argc, char **argv) {
  InitLLVM initLLVM(argc, argv);
  cl::OptionCategory category("Options");
  cl::opt<std::string> input(cl::Positional, cl::Required, cl::cat(category),
                             cl::desc("<layer.mlir, or - for standard input>"));
  cl::opt<std::string> output(
      "o", cl::init("-"), cl::value_desc("file"), cl::cat(category),
      cl::desc("Where to write; by default, standard output"));
  cl::opt<std::string> target(
      "target", cl::init("cpu"), cl::value_desc("target"), cl::cat(category),
      cl::desc(
          "cpu (the default), cpu:ISA, cuda (the GPU present) or cuda:sm_NN"));
  cl::opt<std::string> tuning("tuning", cl::value_desc("file"),
                              cl::cat(category),
                              cl::desc("Plans that moe-run --tune has chosen"));
  cl::opt<Output> kind(
      "emit", cl::init(Output::SharedObject), cl::cat(category),
      cl::desc("What to write"),
      cl::values(clEnumValN(Output::SharedObject, "module",
                            "A module for the runtime (the default)"),
                 clEnumValN(Output::LLVM, "llvm", "LLVM IR"),
                 clEnumValN(Output::PTX, "ptx", "The kernels' PTX"),
                 clEnumValN(Output::Plan, "plan", "Each stage and its plans")));
  cl::HideUnrelatedOptions(category);
  cl::ParseCommandLineOptions(argc, argv, "Compiles MoE layers\n");
  // An unset shell variable must not turn into a default.
  return reportAndGetStatus(
      "moe-compile", tuning.getNumOccurrences() && tuning.empty()
                         ? makeError("--tuning is empty")
                         : compileFile(input, target, tuning, kind, output));
}
} // namespace moe
