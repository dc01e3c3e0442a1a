// Runs a module by the plain reference lowering, and judges a target by it.
//
// A check of `function` on a target takes three steps:
//
//   1. Run the module on the target.
//   2. `buildProbe`, and run that on the target with the same arguments.
//   3. `checkAgainstReference` with the results of both.
//
// Every DLTensor here is dense and in host memory. Arguments are plain, never
// packed, and are neither copied nor written. A module's context needs only the
// dialects that the module uses, and the module is left as it is.

#ifndef MOE_REFERENCE_REFERENCE_H
#define MOE_REFERENCE_REFERENCE_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/Error.h"

#include <dlpack/dlpack.h>

#include <cstddef>
#include <string>
#include <vector>

namespace moe {

/// A dense tensor that owns its elements.
struct HostTensor {
  DLDataType dtype;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;

  /// Valid while this tensor lives.
  DLTensor view() const {
    return {.data = const_cast<std::byte *>(bytes.data()),
            .device = {kDLCPU, 0},
            .ndim = int(shape.size()),
            .dtype = dtype,
            .shape = const_cast<int64_t *>(shape.data())};
  }
};

/// Returns the results of `function`. Arguments that do not fit it, IR that
/// cannot be lowered and faults in the data, such as a bad id, are errors.
llvm::Expected<std::vector<HostTensor>>
runReference(mlir::ModuleOp module, llvm::StringRef function,
             llvm::ArrayRef<DLTensor> arguments);

/// Returns a module whose one public function has the name and arguments of
/// `function`, and returns the decision of each selection that it makes: the
/// ids of `moe.top_k`, the marks of `moe.keep_best` and the passes of
/// `moe.sinkhorn`. `withKeys` gives only the first two, each after its keys.
/// The module is null if it makes none.
llvm::Expected<mlir::OwningOpRef<mlir::ModuleOp>>
buildProbe(mlir::ModuleOp module, llvm::StringRef function,
           bool withKeys = false);

struct Verdict {
  bool passed;
  /// For people: lines that each end in a newline, and give the worst error
  /// and its place.
  std::string summary;
};

/// Judges a target's `results`. The reference follows the `selections` that the
/// probe returned (none without a probe), which pass only if they differ from
/// its own at near-ties alone. A mismatch is a verdict, not an error.
llvm::Expected<Verdict>
checkAgainstReference(mlir::ModuleOp module, llvm::StringRef function,
                      llvm::ArrayRef<DLTensor> arguments,
                      llvm::ArrayRef<DLTensor> results,
                      llvm::ArrayRef<DLTensor> selections);

/// Judges each result of one compilation of `function` by that of another, with
/// the same tolerances and without running anything.
llvm::Expected<std::vector<Verdict>>
compareRuns(mlir::ModuleOp module, llvm::StringRef function,
            llvm::ArrayRef<DLTensor> actual, llvm::ArrayRef<DLTensor> expected);

} // namespace moe

#endif // MOE_REFERENCE_REFERENCE_H
