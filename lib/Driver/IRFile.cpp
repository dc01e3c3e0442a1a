// Reads and compiles IR for the tools and the C API.

#include "moe/Driver/IRFile.h"
#include "moe/Driver/Diagnostics.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Dialect/MoEOps.h"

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
                                            const CompileOptions &options,
                                            Output output) {
  FailureOr<std::string> code =
      compile(module, options.target, output, options.tuning);
  if (failed(code))
    return makeError("cannot compile for target '{0}'", options.target);
  return std::move(*code);
}

Expected<std::string> moe::compileApart(StringRef source,
                                        const CompileOptions &options) {
  auto file = IRFile::parse({source, "<the layer>"}, getDiagnostics(),
                            IRFile::Threading::DISABLED);
  if (!file)
    return file.takeError();
  mlir::ModuleOp module = (*file)->getModule();
  std::string errors;
  mlir::ScopedDiagnosticHandler handler(
      module.getContext(), [&](mlir::Diagnostic &diagnostic) {
        if (diagnostic.getSeverity() == mlir::DiagnosticSeverity::Error)
          errors += ": " + diagnostic.str();
      });
  auto code = compileOrExplain(module, options, Output::SharedObject);
  if (!code)
    return makeError("{0}{1}", toString(code.takeError()), errors);
  return code;
}

int moe::reportAndGetStatus(StringRef tool, Error error) {
  if (!error)
    return 0;
  WithColor::error(errs(), tool) << toString(std::move(error)) << '\n';
  return 1;
}

IRFile::IRFile(raw_ostream &log, Threading threading)
    : context(threading), diagnostics(sources, &context, log) {
  mlir::DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  // Its attributes describe IR that has none of its ops too.
  context.loadDialect<MoEDialect>();
  context.printOpOnDiagnostic(false);
}

Expected<std::unique_ptr<IRFile>>
IRFile::parse(MemoryBufferRef contents, raw_ostream &log, Threading threading) {
  StringRef name = contents.getBufferIdentifier(), bytes = contents.getBuffer();
  if (!mlir::isBytecode(contents)) {
    // The parser would quote megabytes of a binary file as its first line.
    if (bytes.contains('\0'))
      return makeError("'{0}' is neither UTF-8 text nor MLIR bytecode", name);
    bytes.consume_front("\xEF\xBB\xBF");
  }

  std::unique_ptr<IRFile> file(new IRFile(log, threading));
  file->sources.AddNewSourceBuffer(MemoryBuffer::getMemBufferCopy(bytes, name),
                                   SMLoc());
  file->module =
      mlir::parseSourceFile<mlir::ModuleOp>(file->sources, &file->context);
  if (!file->module)
    return makeError("'{0}' is not valid IR", name);
  return file;
}
