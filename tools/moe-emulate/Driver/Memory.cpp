// Driver calls that allocate, copy and fill memory.

#include "Driver/Device.h"

#include <cstring>

using namespace moe::emulator;

MOE_DRIVER_CALL cuMemAlloc_v2(DevicePointer *pointer, size_t size) {
  return serve(Needs::Context, [&](Device &device) {
    if (!size)
      fail(Status::InvalidValue, "cannot allocate zero bytes");
    device.checkNoCapture();
    required(pointer) = device.memory.allocate(size);
    device.trace("alloc ", size);
  });
}

MOE_DRIVER_CALL cuMemFree_v2(DevicePointer pointer) {
  return serve(Needs::Context, [&](Device &device) {
    if (!pointer)
      return;
    device.checkNoCapture();
    device.memory.free(pointer);
    device.trace("free");
  });
}

MOE_DRIVER_CALL cuMemGetInfo_v2(size_t *free, size_t *total) {
  return serve(Needs::Context, [&](Device &device) {
    required(free) = device.memory.getFreeBytes();
    required(total) = device.memory.getCapacity();
  });
}

MOE_DRIVER_CALL cuPointerGetAttribute(void *value, int attribute,
                                      DevicePointer pointer) {
  return serve(Needs::Initialization, [&](Device &device) {
    const GlobalMemory::Allocation *allocation = device.memory.find(pointer);
    if (!allocation || !allocation->contains(pointer, 1))
      throw Refusal{Status::InvalidValue};
    auto answer = [&]<typename T>(T result) {
      required(static_cast<T *>(value)) = result;
    };
    switch (attribute) {
    case 1: // CONTEXT
      return answer(&device.context);
    case 2: // MEMORY_TYPE, which is CU_MEMORYTYPE_DEVICE
      return answer(2);
    case 3: // DEVICE_POINTER
      return answer(pointer);
    case 8: // IS_MANAGED
    case 9: // DEVICE_ORDINAL
      return answer(0);
    case 11: // RANGE_START_ADDR
      return answer(allocation->address);
    case 12: // RANGE_SIZE
      return answer(allocation->size);
    default:
      fail(Status::NotSupported, "attribute ", attribute, " is not emulated");
    }
  });
}

static std::byte *locate(Device &device, DevicePointer pointer, size_t size) {
  try {
    return device.memory.access(pointer, size);
  } catch (const Fault &fault) {
    throw Fault(Status::InvalidValue, fault.what());
  }
}

template <typename T>
static T *locate(Device &device, T *host, size_t) {
  if (!host || device.memory.find(reinterpret_cast<uintptr_t>(host)))
    fail(Status::InvalidValue, host, " is not a host pointer");
  return host;
}

/// A call with no stream is synchronous.
using OptionalStream = std::optional<void *>;

/// Enqueues a copy or a fill, which never overlaps the kernels around it.
static Status transfer(OptionalStream stream, const char *caller,
                       const std::function<void(Device &)> &work) {
  auto body = [&](Device &device) {
    if (!stream)
      device.checkNoCapture();
    device.enqueue(stream.value_or(nullptr), [=](Device &device, Stream &on) {
      on.running.clear();
      work(device);
    });
  };
  return serve(Needs::Context, body, caller);
}

template <typename To, typename From>
static Status copy(To to, From from, size_t size, OptionalStream stream,
                   const char *caller = __builtin_FUNCTION()) {
  return transfer(stream, caller, [=](Device &device) {
    if (size)
      std::memmove(locate(device, to, size), locate(device, from, size), size);
    device.trace("copy ", std::is_pointer_v<From> ? "Hto" : "Dto",
                 std::is_pointer_v<To> ? "H " : "D ", size,
                 stream ? " async" : "");
  });
}

MOE_DRIVER_CALL cuMemcpyHtoD_v2(DevicePointer to, const void *from,
                                size_t size) {
  return copy(to, from, size, std::nullopt);
}

MOE_DRIVER_CALL cuMemcpyDtoH_v2(void *to, DevicePointer from, size_t size) {
  return copy(to, from, size, std::nullopt);
}

MOE_DRIVER_CALL cuMemcpyDtoD_v2(DevicePointer to, DevicePointer from,
                                size_t size) {
  return copy(to, from, size, std::nullopt);
}

MOE_DRIVER_CALL cuMemcpyHtoDAsync_v2(DevicePointer to, const void *from,
                                     size_t size, void *stream) {
  return copy(to, from, size, stream);
}

MOE_DRIVER_CALL cuMemcpyDtoHAsync_v2(void *to, DevicePointer from, size_t size,
                                     void *stream) {
  return copy(to, from, size, stream);
}

MOE_DRIVER_CALL cuMemcpyDtoDAsync_v2(DevicePointer to, DevicePointer from,
                                     size_t size, void *stream) {
  return copy(to, from, size, stream);
}

template <typename T>
static Status fill(DevicePointer to, T value, size_t count,
                   OptionalStream stream,
                   const char *caller = __builtin_FUNCTION()) {
  return transfer(stream, caller, [=](Device &device) {
    if (to % sizeof(T) || count > SIZE_MAX / sizeof(T))
      fail(Status::InvalidValue, "cannot fill ", count, " words at ", Hex{to});
    size_t size = count * sizeof(T);
    if (size)
      std::fill_n(reinterpret_cast<T *>(locate(device, to, size)), count,
                  value);
    device.trace("memset ", size, stream ? " async" : "");
  });
}

MOE_DRIVER_CALL cuMemsetD8_v2(DevicePointer to, uint8_t value, size_t count) {
  return fill(to, value, count, std::nullopt);
}

MOE_DRIVER_CALL cuMemsetD32_v2(DevicePointer to, uint32_t value, size_t count) {
  return fill(to, value, count, std::nullopt);
}

MOE_DRIVER_CALL cuMemsetD8Async(DevicePointer to, uint8_t value, size_t count,
                                void *stream) {
  return fill(to, value, count, stream);
}

MOE_DRIVER_CALL cuMemsetD32Async(DevicePointer to, uint32_t value, size_t count,
                                 void *stream) {
  return fill(to, value, count, stream);
}
