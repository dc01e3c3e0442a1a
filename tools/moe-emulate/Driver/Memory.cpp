// Driver calls that allocate, copy and fill memory.

#include "Driver/Driver.h"

#include <cstring>

using namespace moe::emulator;

MOE_DRIVER_CALL cuMemAlloc_v2(DevicePointer *pointer, size_t size) {
  return serve([&](Device &device) {
    if (!size)
      fail(Status::InvalidValue, "cannot allocate zero bytes");
    device.checkNoCapture();
    required(pointer) = device.memory.allocate(size);
    device.trace("alloc ", size);
  });
}

MOE_DRIVER_CALL cuMemFree_v2(DevicePointer pointer) {
  return serve([&](Device &device) {
    if (!pointer)
      return;
    device.checkNoCapture();
    device.drain();
    device.memory.free(pointer);
    device.trace("free");
  });
}

MOE_DRIVER_CALL cuMemAllocHost_v2(void **pointer, size_t size) {
  return serve([&](Device &device) {
    if (!size)
      fail(Status::InvalidValue, "cannot allocate zero bytes");
    device.checkNoCapture();
    required(pointer) = device.driver.pinned.allocate(size);
    device.trace("alloc ", size, " pinned");
  });
}

MOE_DRIVER_CALL cuMemFreeHost(void *pointer) {
  return serve([&](Device &device) {
    if (!pointer)
      return;
    device.checkNoCapture();
    device.drain();
    device.driver.pinned.free(pointer);
    device.trace("free pinned");
  });
}

MOE_DRIVER_CALL cuMemGetInfo_v2(size_t *free, size_t *total) {
  return serve([&](Device &device) {
    required(free) = device.memory.getFreeBytes();
    required(total) = device.memory.getCapacity();
  });
}

MOE_DRIVER_CALL cuPointerGetAttribute(void *value, int attribute,
                                      DevicePointer pointer) {
  return serve(Needs::Initialization, [&](Driver &driver) {
    auto owner = std::ranges::find_if(driver.devices, [&](Device &device) {
      return device.memory.find(pointer) != nullptr;
    });
    if (owner == driver.devices.end())
      throw Refusal{Status::InvalidValue};
    Device &device = *owner;
    const GlobalMemory::Allocation *allocation = device.memory.find(pointer);
    if (!allocation->contains(pointer, 1))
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
      return answer(0);
    case 9: // DEVICE_ORDINAL
      return answer(device.ordinal);
    case 11: // RANGE_START_ADDR
      return answer(allocation->address);
    case 12: // RANGE_SIZE
      return answer(allocation->size);
    default:
      fail(Status::NotSupported, "attribute ", attribute, " is not emulated");
    }
  });
}

namespace {
/// One end of a copy.
struct Buffer {
  Buffer(Device &device, DevicePointer pointer, size_t size)
      : device(&device), address(pointer), size(size) {}
  Buffer(Device &device, const void *host, size_t size)
      : Buffer(device, uintptr_t(host), size) {
    if (size && (!host || GlobalMemory::isDeviceAddress(address)))
      fail(Status::InvalidValue, host, " is not a host pointer");
    isPageable = !device.driver.pinned.holds(address, size);
  }

  /// A graph may outlive its memory, so this checks anew on each use.
  std::byte *locate() const {
    return isPageable || !size ? reinterpret_cast<std::byte *>(address)
                               : device->locate(address, size);
  }
  void addTo(RangeSet &ranges) const {
    locate();
    if (!isPageable)
      ranges.add(address, size);
  }

  Device *device;
  uint64_t address, size;
  bool isPageable = false;
};
} // namespace

/// A call with no stream is synchronous.
using OptionalStream = std::optional<void *>;

/// Enqueues a copy or a fill, whose line of the trace starts with its name.
static void transfer(Device &device, OptionalStream handle, Work work,
                     bool mustWait) {
  if (!handle)
    device.checkNoCapture();
  work.trace = {handle ? work.name + " async" : work.name};
  Stream &stream = device.getStream(handle.value_or(nullptr));
  device.enqueue(stream, std::move(work));
  if (!handle || (mustWait && !stream.branch.capture))
    device.waitFor(device.getEnd(stream));
}

template <typename To, typename From>
static Status copy(To toPointer, From fromPointer, size_t size,
                   OptionalStream stream,
                   const char *caller = __builtin_FUNCTION()) {
  auto body = [&](Device &device) {
    Buffer to(device, toPointer, size), from(device, fromPointer, size);
    Work work{concat("copy ", std::is_pointer_v<From> ? "Hto" : "Dto",
                     std::is_pointer_v<To> ? "H " : "D ", size)};
    to.addTo(work.effects.writes);
    from.addTo(work.effects.reads);
    // The driver stages pageable memory: it reads it within the call, and
    // returns only once it has written it.
    std::vector<std::byte> staged;
    if (from.isPageable && stream && !device.getStream(*stream).branch.capture)
      staged.assign(from.locate(), from.locate() + size);
    work.run = [to, from, size, staged = std::move(staged)](Effects &,
                                                            RunningKernels &) {
      if (size)
        std::memmove(to.locate(),
                     staged.empty() ? from.locate() : staged.data(), size);
      return true;
    };
    transfer(device, stream, std::move(work), /*mustWait=*/to.isPageable);
  };
  return serve(body, caller);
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
  auto body = [&](Device &device) {
    if (to % sizeof(T) || count > SIZE_MAX / sizeof(T))
      fail(Status::InvalidValue, "cannot fill ", count, " words at ", Hex{to});
    Buffer buffer(device, to, count * sizeof(T));
    Work work{concat("memset ", buffer.size)};
    buffer.addTo(work.effects.writes);
    work.run = [=](Effects &, RunningKernels &) {
      std::fill_n(reinterpret_cast<T *>(buffer.locate()), count, value);
      return true;
    };
    transfer(device, stream, std::move(work), /*mustWait=*/false);
  };
  return serve(body, caller);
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
