// Keeps LLVM's signal handlers out of the program that hosts the compiler.

#ifndef MOE_CAPI_SIGNALS_H
#define MOE_CAPI_SIGNALS_H

namespace moe {

/// LLVM installs handlers with its first temporary file, to remove it. They
/// would swallow the host's SIGUSR1, so only our own tools allow them.
inline bool allowsSignalHandlers = false;

} // namespace moe

#endif // MOE_CAPI_SIGNALS_H
