// The meaning of --target and --tuning.

#ifndef MOE_TOOLS_COMPILE_COMPILEOPTIONS_H
#define MOE_TOOLS_COMPILE_COMPILEOPTIONS_H

#include "moe/Codegen/Tuning.h"

namespace moe {

/// Turns `cuda` into the latest target that GPU number `gpu` runs, if it
/// exists.
std::string resolveTarget(llvm::StringRef target, int gpu = 0);

struct CompileOptions {
  /// Resolves the target. `tuningPath` may be empty.
  static llvm::Expected<CompileOptions>
  get(llvm::StringRef target, llvm::StringRef tuningPath, int gpu = 0);

  std::string target;
  Tuning tuning;
};

/// Whether a GPU of this name is an emulator, whose times mean nothing.
inline bool isEmulator(llvm::StringRef device) {
  return device.contains_insensitive("emulat");
}

} // namespace moe

#endif // MOE_TOOLS_COMPILE_COMPILEOPTIONS_H
