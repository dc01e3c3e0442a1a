// Replaces what the static LLVM refers to and the tools do without.

#include "llvm/Plugins/PassPlugin.h"

#include <sys/random.h>

/// The linker sends the initialisers of unused back ends here.
extern "C" void moeSkipBackEnd() {}

/// Polly serves only link-time optimisation, which the compiler never asks for.
llvm::PassPluginLibraryInfo getPollyPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "Polly", "", [](llvm::PassBuilder &) {}};
}

/// glibc has this from 2.36 on, which Ubuntu 22.04 predates. LLVM uses it to
/// name temporary files, and tries again if a name is taken.
extern "C" uint32_t arc4random() noexcept {
  uint32_t value = 0;
  if (getrandom(&value, sizeof(value), 0) < 0)
    abort();
  return value;
}
