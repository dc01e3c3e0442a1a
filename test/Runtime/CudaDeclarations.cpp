// Checks the runtime's declarations of the CUDA driver against cuda.h, and of
// NCCL against nccl.h, on a machine that has them.

#if __has_include(<cuda.h>)

#include "Runtime/CudaDriver.h"

#include <cstddef>
#include <cuda.h>
#include <type_traits>

using namespace moe::runtime::cuda;

/// Whether a parameter that we declare as `Ours` is passed as `Theirs` is.
template <typename Ours, typename Theirs>
constexpr bool agrees() {
  if constexpr (std::is_same_v<Ours, Theirs>)
    return true;
  else if constexpr (std::is_same_v<Ours, TensorMap>)
    return std::is_same_v<Theirs, CUtensorMap>;
  else if constexpr (std::is_same_v<Ours, const LaunchConfig>)
    return std::is_same_v<Theirs, const CUlaunchConfig>;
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
MOE_CUDA_OPTIONAL_FUNCTIONS(MOE_CHECK)

template <typename Ours, typename Theirs>
constexpr bool canStandFor =
    sizeof(Ours) == sizeof(Theirs) && alignof(Ours) >= alignof(Theirs);

static_assert(canStandFor<TensorMap, CUtensorMap>);
static_assert(canStandFor<LaunchAttribute, CUlaunchAttribute>);
static_assert(canStandFor<LaunchConfig, CUlaunchConfig>);

#define MOE_CHECK_FIELD(Name, ours, theirs)                                    \
  static_assert(offsetof(Launch##Name, ours) ==                                \
                offsetof(CUlaunch##Name, theirs))
MOE_CHECK_FIELD(Attribute, id, id);
MOE_CHECK_FIELD(Attribute, value, value.cooperative);
MOE_CHECK_FIELD(Attribute, value, value.programmaticStreamSerializationAllowed);
MOE_CHECK_FIELD(Config, grid, gridDimX);
MOE_CHECK_FIELD(Config, block, blockDimX);
MOE_CHECK_FIELD(Config, sharedBytes, sharedMemBytes);
MOE_CHECK_FIELD(Config, stream, hStream);
MOE_CHECK_FIELD(Config, attributes, attrs);
MOE_CHECK_FIELD(Config, numAttributes, numAttrs);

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
static_assert(FunctionSharedPercent ==
              int(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT));
static_assert(JitErrorLog == int(CU_JIT_ERROR_LOG_BUFFER));
static_assert(JitErrorLogBytes == int(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES));
static_assert(ErrorUnsupportedPTXVersion ==
              int(CUDA_ERROR_UNSUPPORTED_PTX_VERSION));
static_assert(DeviceL2Bytes == int(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
static_assert(LaunchCooperative == int(CU_LAUNCH_ATTRIBUTE_COOPERATIVE));
static_assert(LaunchProgrammaticSerialization ==
              int(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION));
static_assert(MapUInt16 == int(CU_TENSOR_MAP_DATA_TYPE_UINT16));
static_assert(MapUInt32 == int(CU_TENSOR_MAP_DATA_TYPE_UINT32));
static_assert(MapInterleaveNone == int(CU_TENSOR_MAP_INTERLEAVE_NONE));
static_assert(MapSwizzle128 == int(CU_TENSOR_MAP_SWIZZLE_128B));
static_assert(MapPromote256 == int(CU_TENSOR_MAP_L2_PROMOTION_L2_256B));
static_assert(MapFillZeros == int(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
static_assert(StreamNonBlocking == int(CU_STREAM_NON_BLOCKING));
static_assert(CaptureThreadLocal == int(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
static_assert(NotCapturing == int(CU_STREAM_CAPTURE_STATUS_NONE));
static_assert(EventWithoutTime == int(CU_EVENT_DISABLE_TIMING));
static_assert(ErrorNotReady == int(CUDA_ERROR_NOT_READY));

#if __has_include(<nccl.h>)

#include "Runtime/NcclLibrary.h"

#include <nccl.h>

namespace moe::runtime::nccl {

template <typename Ours, typename Theirs>
constexpr bool passesAs =
    agrees<Ours, Theirs>() ||
    (std::is_same_v<Ours, UniqueId> && std::is_same_v<Theirs, ncclUniqueId>) ||
    (std::is_same_v<Ours, UniqueId *> &&
     std::is_same_v<Theirs, ncclUniqueId *>) ||
    (std::is_same_v<Ours, Config *> && std::is_same_v<Theirs, ncclConfig_t *>);

template <typename Our, typename... Ours, typename Their, typename... Theirs>
constexpr bool agree(Our (*)(Ours...), Their (*)(Theirs...)) {
  return passesAs<Our, Their> && (passesAs<Ours, Theirs> && ...);
}

#define MOE_CHECK_NCCL(member, symbol, ...)                                    \
  static_assert(agree(decltype(Library::member)(), decltype (&symbol)()));
MOE_NCCL_FUNCTIONS(MOE_CHECK_NCCL)

static_assert(canStandFor<UniqueId, ncclUniqueId>);
static_assert(sizeof(Config) <= sizeof(ncclConfig_t));
constexpr ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
static_assert(Config{}.magic == defaults.magic);

#define MOE_CHECK_OPTION(ours, theirs)                                         \
  static_assert(offsetof(Config, ours) == offsetof(ncclConfig_t, theirs))
MOE_CHECK_OPTION(size, size);
MOE_CHECK_OPTION(magic, magic);
MOE_CHECK_OPTION(version, version);
MOE_CHECK_OPTION(blocking, blocking);
MOE_CHECK_OPTION(clusterSize, cgaClusterSize);
MOE_CHECK_OPTION(minBlocks, minCTAs);
MOE_CHECK_OPTION(maxBlocks, maxCTAs);
MOE_CHECK_OPTION(network, netName);
MOE_CHECK_OPTION(sharesWithSplits, splitShare);

static_assert(Success == int(ncclSuccess));
static_assert(InProgress == int(ncclInProgress));
static_assert(Int8 == int(ncclInt8));

} // namespace moe::runtime::nccl

#endif
#endif
