// The driver call that encodes a tensor map.

#include "Machine/TensorMap.h"

#include "Driver/Driver.h"

#include <cstring>

using namespace moe::emulator;

/// Checks that an argument is a multiple of `step` from `least` to `most`.
static uint64_t check(const std::string &name, uint64_t value, uint64_t least,
                      uint64_t most, uint64_t step = 1) {
  if (value < least || value > most)
    fail(Status::InvalidValue, name, " is ", value, ", but must be from ",
         least, " to ", most);
  if (value % step)
    fail(Status::InvalidValue, name, " is ", value,
         ", but must be a multiple of ", step);
  return value;
}

MOE_DRIVER_CALL
cuTensorMapEncodeTiled(void *result, unsigned type, uint32_t rank,
                       DevicePointer address, const uint64_t *sizes,
                       const uint64_t *strides, const uint32_t *box,
                       const uint32_t *elementStrides, unsigned interleave,
                       unsigned swizzle, unsigned promotion, unsigned fill) {
  // By CUtensorMapDataType. The packed types after these need a later GPU.
  constexpr unsigned elementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  constexpr unsigned firstFloat = 6, firstConverted = 10;
  return serve([&](Device &device) {
    if (device.settings.architecture.capability < 90)
      fail(Status::NotSupported, "tensor maps need sm_90");
    check("the map's address", uintptr_t(result), 1, UINT64_MAX,
          TensorMap::alignment);
    TensorMap map;
    map.address = check("the tensor's address", address, 1, UINT64_MAX, 16);
    map.rank = check("the rank", rank, 1, TensorMap::maxRank);
    map.strides[0] =
        elementBytes[check("the type", type, 0, std::size(elementBytes) - 1)];
    map.swizzleBytes = 16 << check("the swizzle", swizzle, 0, 3);
    map.fillsWithNaN = check("the fill", fill, 0, type >= firstFloat);
    check("the L2 promotion", promotion, 0, 3);
    bool isEmulated =
        !check("the interleave", interleave, 0, 2) && type < firstConverted;
    for (unsigned axis = 0; axis < rank; ++axis) {
      auto name = [&](const char *array) { return concat(array, ' ', axis); };
      map.sizes[axis] =
          check(name("size"), (&required(sizes))[axis], 1, uint64_t(1) << 32);
      map.box[axis] = check(name("box size"), (&required(box))[axis], 1, 256);
      uint64_t step = check(name("element stride"),
                            (&required(elementStrides))[axis], 1, 8);
      if (!axis)
        continue;
      isEmulated &= step == 1;
      map.strides[axis] =
          check(name("the stride of axis"), (&required(strides))[axis - 1], 0,
                (uint64_t(1) << 40) - 1, 16);
    }
    uint64_t rowBytes =
        check("the box's inner size in bytes", map.box[0] * map.strides[0], 16,
              swizzle ? map.swizzleBytes : UINT32_MAX, 16);
    if (!isEmulated || (swizzle && rowBytes < map.swizzleBytes))
      fail(Status::NotSupported,
           "interleaving, element strides, converting types and boxes narrower "
           "than their swizzle are not emulated");
    std::memset(result, 0, TensorMap::bytes);
    std::memcpy(result, &map, sizeof(map));
  });
}
