// The edge of the C API, where exceptions become statuses.

#ifndef MOE_RUNTIME_GUARDED_H
#define MOE_RUNTIME_GUARDED_H

#include "Error.h"

#include <memory>

namespace moe::runtime {

/// The one status that needs no memory.
inline MoeError outOfMemory{MoeOutOfMemory, "out of memory"};

template <typename Body>
MoeStatus guarded(const Body &body) noexcept {
  try {
    try {
      body();
      return nullptr;
    } catch (...) {
      return new MoeError(getCurrentError());
    }
  } catch (...) {
    return &outOfMemory;
  }
}

/// The other way: throws what a caller's function has returned.
inline void check(MoeStatus returned) {
  std::unique_ptr<MoeError, void (*)(MoeStatus)> status(returned,
                                                        moeStatusDestroy);
  if (status)
    throw *status;
}

} // namespace moe::runtime

#endif // MOE_RUNTIME_GUARDED_H
