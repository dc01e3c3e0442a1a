// A call whose kernels are being enqueued on a GPU.

#ifndef MOE_RUNTIME_CUDACALL_H
#define MOE_RUNTIME_CUDACALL_H

#include "ActiveCall.h"

namespace moe::runtime {

class CudaTrace;

/// What the launcher of its kernels and the mover of its messages share.
struct CudaCall : ActiveCall {
  /// Null unless the call is traced.
  CudaTrace *trace = nullptr;
  /// Whether the next kernel also follows the work of another stream.
  bool followsMessages = false;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CUDACALL_H
