// The IR that a tool or the C API is given.

#ifndef MOE_DRIVER_IRFILE_H
#define MOE_DRIVER_IRFILE_H

#include "moe/Compiler/Compiler.h"
#include "moe/Driver/CompileOptions.h"
#include "moe/Driver/Diagnostics.h"

#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/SourceMgr.h"

namespace moe {

/// Reads a file, or standard input for "-".
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>>
readInput(llvm::StringRef path);

/// Compiles `module`, whose diagnostics say why if that fails.
llvm::Expected<std::string> compileOrExplain(mlir::ModuleOp module,
                                             const CompileOptions &options,
                                             Output output);

/// Compiles the text of a module in a context of its own, so that several
/// threads can at once. It prints nothing: the error holds the diagnostics.
llvm::Expected<std::string> compileApart(llvm::StringRef source,
                                         const CompileOptions &options);

/// Prints `error`, if it is one, and returns the tool's exit status.
int reportAndGetStatus(llvm::StringRef tool, llvm::Error error);

class IRFile {
public:
  using Threading = mlir::MLIRContext::Threading;

  /// Parses and verifies text or bytecode. These and all later diagnostics go
  /// to `log`.
  static llvm::Expected<std::unique_ptr<IRFile>>
  parse(llvm::MemoryBufferRef contents,
        llvm::raw_ostream &log = getDiagnostics(),
        Threading threading = Threading::ENABLED);

  mlir::ModuleOp getModule() const { return *module; }

private:
  IRFile(llvm::raw_ostream &log, Threading threading);

  mlir::MLIRContext context;
  llvm::SourceMgr sources;
  mlir::SourceMgrDiagnosticHandler diagnostics;
  mlir::OwningOpRef<mlir::ModuleOp> module;
};

} // namespace moe

#endif // MOE_DRIVER_IRFILE_H
