// What DLPack 1 has added. Distributions still ship the header of version 0.

#ifndef MOE_PYTHON_DLPACK_H
#define MOE_PYTHON_DLPACK_H

#include <dlpack/dlpack.h>

namespace moe::python {

struct DLPackRelease {
  uint32_t major, minor;
};

/// DLManagedTensorVersioned.
struct VersionedTensor {
  static constexpr uint64_t readOnly = 1, copied = 2;

  DLPackRelease version;
  void *context;
  void (*deleter)(VersionedTensor *);
  uint64_t flags;
  DLTensor tensor;
};

/// DLPackExchangeAPI, a framework's way around its Python code. The functions
/// return 0 for success. All but `allocate` raise Python's exceptions.
struct ExchangeApi {
  DLPackRelease version;
  const ExchangeApi *previous;
  int (*allocate)(DLTensor *prototype, VersionedTensor **out, void *context,
                  void (*fail)(void *context, const char *kind,
                               const char *message));
  int (*fromObject)(void *object, VersionedTensor **out);
  int (*toObject)(VersionedTensor *tensor, void **out);
  int (*peek)(void *object, DLTensor *out);
  int (*getCurrentStream)(DLDeviceType type, int32_t device, void **out);
};

} // namespace moe::python

#endif // MOE_PYTHON_DLPACK_H
