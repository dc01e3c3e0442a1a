// Checks of one DLTensor. Each fails with a message that starts with `label`.

#ifndef MOE_RUNTIME_TENSORS_H
#define MOE_RUNTIME_TENSORS_H

#include "moe-c/Runtime.h"

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace moe::runtime {

/// The element type of packed arguments.
constexpr DLDataType packedType{kDLUInt, 8, 1};

std::optional<DLDataType> parseType(std::string_view name);
bool isSameType(DLDataType a, DLDataType b);
std::string describe(DLDevice device);
/// As in "[?, 8]". `rows`, if given, replaces the first size.
std::string describeShape(std::span<const int64_t> shape,
                          std::optional<int64_t> rows = std::nullopt);

/// Checks the element type and the shape. The first size must be `rows` if that
/// is given, and is otherwise free if `shape` says MOE_DYNAMIC.
void checkType(std::string_view label, const DLTensor &tensor, DLDataType dtype,
               std::span<const int64_t> shape,
               std::optional<int64_t> rows = std::nullopt);

/// The device of `tensor`, where pinned host memory counts as the CPU's.
DLDevice getDevice(const DLTensor &tensor);

/// The memory from a tensor's first byte to its last.
struct Region {
  /// Checks that there is memory, if any is needed, and that it is aligned.
  static Region get(std::string_view label, void *data, uint64_t offset,
                    uint64_t bytes, size_t alignment);
  void checkDisjointFrom(const Region &other) const;
  bool coincidesWith(const Region &other) const {
    return data == other.data && bytes == other.bytes &&
           rowStride == other.rowStride;
  }

  std::string_view label;
  char *data;
  uint64_t bytes;
  /// In elements.
  int64_t rowStride = 0;
};

/// What a kernel asks of a tensor's memory.
struct Placement {
  DLDevice device;
  /// Beyond that of the elements and that which the device asks for.
  size_t alignment = 1;
  bool allowsRowStride = false;
};

/// Checks the device, strides and address of a tensor that passed checkType.
Region locate(std::string_view label, const DLTensor &tensor,
              const Placement &placement);

} // namespace moe::runtime

#endif // MOE_RUNTIME_TENSORS_H
