// Reads and compiles IR for moe-compile and moe-run.

#include "IRFile.h"

#include "moe/Checkpoint/Files.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/WithColor.h"

using namespace llvm;
using namespace moe;

Expected<std::unique_ptr<MemoryBuffer>> moe::readInput(StringRef path) {
  auto contents = MemoryBuffer::getFileOrSTDIN(path);
  if (!contents)
    return makeError("cannot read '{0}': {1}", path,
                     contents.getError().message());
  return std::move(*contents);
}

Expected<std::string> moe::compileOrExplain(mlir::ModuleOp module,
                                            StringRef target, Output output) {
  FailureOr<std::string> code = compile(module, target, output);
  if (failed(code))
    return makeError("cannot compile for target '{0}'", target);
  return std::move(*code);
}

int moe::reportAndGetStatus(StringRef tool, Error error) {
  if (!error)
    return 0;
  WithColor::error(errs(), tool) << toString(std::move(error)) << '\n';
  return 1;
}

IRFile::IRFile() : diagnostics(sources, &context) {
  mlir::DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.printOpOnDiagnostic(false);
}

Expected<std::unique_ptr<IRFile>> IRFile::parse(MemoryBufferRef contents) {
  StringRef name = contents.getBufferIdentifier(), bytes = contents.getBuffer();
  if (!mlir::isBytecode(contents)) {
    // The parser would quote megabytes of a binary file as its first line.
    if (bytes.contains('\0'))
      return makeError("'{0}' is neither UTF-8 text nor MLIR bytecode", name);
    bytes.consume_front("\xEF\xBB\xBF");
  }

  std::unique_ptr<IRFile> file(new IRFile);
  file->sources.AddNewSourceBuffer(MemoryBuffer::getMemBufferCopy(bytes, name),
                                   SMLoc());
  file->module =
      mlir::parseSourceFile<mlir::ModuleOp>(file->sources, &file->context);
  if (!file->module)
    return makeError("'{0}' is not valid IR", name);
  return file;
}
