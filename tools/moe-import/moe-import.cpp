// Writes the IR of one MoE block of a Hugging Face checkpoint folder.

#include "moe/Checkpoint/Files.h"
#include "moe/Import/Import.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/WithColor.h"

using namespace llvm;

namespace moe {

static int fail(Error error) {
  WithColor::error(errs(), "moe-import") << toString(std::move(error)) << '\n';
  return 1;
}

int importMain(int argc, char **argv) {
  InitLLVM init(argc, argv);
  cl::OptionCategory category("Import options");
  cl::opt<std::string> folder(cl::Positional, cl::desc("<checkpoint folder>"),
                              cl::cat(category));
  // A string, since cl::opt would read "010" as eight.
  cl::opt<std::string> layer("layer", cl::desc("The layer, counted from 0"),
                             cl::value_desc("N"), cl::cat(category));
  cl::opt<std::string> output("o", cl::desc("Where to write the IR"),
                              cl::value_desc("file"), cl::init("-"),
                              cl::cat(category));
  cl::opt<DType> dtype("dtype",
                       cl::desc("The type to use in place of the model's"),
                       cl::values(clEnumValN(DType::F32, "f32", "float32"),
                                  clEnumValN(DType::BF16, "bf16", "bfloat16"),
                                  clEnumValN(DType::F16, "f16", "float16")),
                       cl::cat(category));
  cl::opt<std::string> stack(
      "stack", cl::desc("The model's stack of layers, such as decoder"),
      cl::value_desc("name"), cl::cat(category));
  cl::opt<std::string> prefix(
      "prefix", cl::desc("What the names of the block's tensors start with"),
      cl::value_desc("text"), cl::cat(category));
  cl::opt<bool> list("list", cl::desc("List the model types that are known"),
                     cl::cat(category));
  cl::HideUnrelatedOptions(category);
  cl::ParseCommandLineOptions(
      argc, argv, "Writes the IR of one MoE block of a checkpoint\n");

  if (list) {
    if (Error error = writeWholeFile(output, printModelTypes))
      return fail(std::move(error));
    return 0;
  }
  if (folder.empty() || layer.empty())
    return fail(makeError("usage: moe-import DIR --layer N [-o layer.mlir]"));

  ImportOptions options{.stack = stack};
  if (StringRef(layer).getAsInteger(10, options.layer))
    return fail(makeError("--layer needs a number, not '{0}'", layer.c_str()));
  if (prefix.getNumOccurrences())
    options.prefix = prefix;
  if (dtype.getNumOccurrences())
    options.dtype = dtype;

  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  mlir::OwningOpRef<mlir::ModuleOp> module;
  if (Error error = importLayer(context, folder, options).moveInto(module))
    return fail(std::move(error));
  if (Error error = writeWholeFile(
          output, [&](raw_ostream &stream) { printLayer(*module, stream); }))
    return fail(std::move(error));
  return 0;
}

} // namespace moe
