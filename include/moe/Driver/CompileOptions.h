// The meaning of --target and --tuning.

#ifndef MOE_DRIVER_COMPILEOPTIONS_H
#define MOE_DRIVER_COMPILEOPTIONS_H

#include "moe/Codegen/Tuning.h"
#include "moe/Driver/Diagnostics.h"

namespace moe {

/// Turns `cuda` into the latest target that GPU number `gpu` runs, if it
/// exists.
std::string resolveTarget(llvm::StringRef target, int gpu = 0);

struct CompileOptions {
  /// Resolves the target. `tuningPath` may be empty.
  static llvm::Expected<CompileOptions>
  get(llvm::StringRef target, llvm::StringRef tuningPath, int gpu = 0,
      llvm::raw_ostream &log = getDiagnostics());

  std::string target;
  Tuning tuning;
};

/// Whether a GPU of this name is an emulator, whose times mean nothing.
inline bool isEmulator(llvm::StringRef device) {
  return device.contains_insensitive("emulat");
}

} // namespace moe

#endif // MOE_DRIVER_COMPILEOPTIONS_H
