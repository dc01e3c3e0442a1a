// Checks the runtime's declarations of the CUDA driver against cuda.h, on a
// machine that has it.

#if __has_include(<cuda.h>)

#include "Runtime/CudaDriver.h"

#include <cuda.h>
#include <type_traits>

using namespace moe::runtime::cuda;

/// Whether a parameter that we declare as `Ours` is passed as `Theirs` is.
template <typename Ours, typename Theirs>
constexpr bool agrees() {
  if constexpr (std::is_same_v<Ours, Theirs>)
    return true;
  else if constexpr (std::is_same_v<Ours, void *>)
    return std::is_same_v<Theirs, CUdeviceptr> ||
           (std::is_pointer_v<Theirs> &&
            std::is_class_v<std::remove_pointer_t<Theirs>>);
  else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>)
    return agrees<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  else
    return std::is_same_v<Ours, int> && std::is_enum_v<Theirs> &&
           sizeof(Theirs) == sizeof(int);
}

template <typename... Ours, typename... Theirs>
constexpr bool agree(Entry<Ours...>, CUresult (*)(Theirs...)) {
  return (agrees<Ours, Theirs>() && ...);
}

#define MOE_CHECK(member, symbol, ...)                                         \
  static_assert(agree(Entry<__VA_ARGS__>(), decltype (&symbol)()));
MOE_CUDA_FUNCTIONS(MOE_CHECK)

static_assert(Success == int(CUDA_SUCCESS));
static_assert(ErrorOutOfMemory == int(CUDA_ERROR_OUT_OF_MEMORY));
static_assert(ErrorNoDevice == int(CUDA_ERROR_NO_DEVICE));
static_assert(DeviceMultiprocessors ==
              int(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
static_assert(DeviceCapabilityMajor ==
              int(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
static_assert(DeviceCapabilityMinor ==
              int(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
static_assert(FunctionMaxDynamicSharedBytes ==
              int(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
static_assert(JitErrorLog == int(CU_JIT_ERROR_LOG_BUFFER));
static_assert(JitErrorLogBytes == int(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES));

#endif
