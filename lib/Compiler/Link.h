// Makes a loadable module of an object file.

#ifndef MOE_LIB_COMPILER_LINK_H
#define MOE_LIB_COMPILER_LINK_H

#include "llvm/Support/Error.h"

namespace moe {

/// Returns the bytes of a shared object. It needs no linker on the machine.
llvm::Expected<std::string> linkSharedObject(llvm::StringRef object);

} // namespace moe

#endif // MOE_LIB_COMPILER_LINK_H
