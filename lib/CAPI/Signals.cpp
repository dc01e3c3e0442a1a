// The linker sends calls of llvm::sys::RemoveFileOnSignal here.

#include "Signals.h"

#include "llvm/ADT/StringRef.h"

bool removeOnSignal(llvm::StringRef path,
                    std::string *error) asm("__real_" MOE_REMOVE_ON_SIGNAL);
bool removeOnSignalIfAllowed(llvm::StringRef path, std::string *error) asm(
    "__wrap_" MOE_REMOVE_ON_SIGNAL);

bool removeOnSignalIfAllowed(llvm::StringRef path, std::string *error) {
  return moe::allowsSignalHandlers && removeOnSignal(path, error);
}
