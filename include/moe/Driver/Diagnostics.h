// Where notes, warnings and the compiler's errors go.

#ifndef MOE_DRIVER_DIAGNOSTICS_H
#define MOE_DRIVER_DIAGNOSTICS_H

#include "llvm/Support/raw_ostream.h"

namespace moe {

/// If it is set, diagnostics go there. So only one of many ranks prints them.
inline llvm::raw_ostream *divertedDiagnostics = nullptr;

inline llvm::raw_ostream &getDiagnostics() {
  return divertedDiagnostics ? *divertedDiagnostics : llvm::errs();
}

} // namespace moe

#endif // MOE_DRIVER_DIAGNOSTICS_H
