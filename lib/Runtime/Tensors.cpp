// Checks a caller's tensors, so that generated code need not.

#include "Tensors.h"
#include "Error.h"
#include "moe/ModuleABI.h"

#include <algorithm>
#include <numeric>

using namespace moe::runtime;

constexpr std::pair<std::string_view, DLDataType> namedTypes[] = {
    {"f16", {kDLFloat, 16, 1}}, {"bf16", {kDLBfloat, 16, 1}},
    {"f32", {kDLFloat, 32, 1}}, {"f64", {kDLFloat, 64, 1}},
    {"i8", {kDLInt, 8, 1}},     {"i32", {kDLInt, 32, 1}},
    {"i64", {kDLInt, 64, 1}},   {"u8", packedType}};

std::optional<DLDataType> moe::runtime::parseType(std::string_view name) {
  for (auto [candidate, dtype] : namedTypes)
    if (candidate == name)
      return dtype;
  return std::nullopt;
}

bool moe::runtime::isSameType(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

static std::string describeType(DLDataType dtype) {
  for (auto [name, candidate] : namedTypes)
    if (isSameType(candidate, dtype))
      return std::string(name);
  return concat("{code ", +dtype.code, ", bits ", +dtype.bits, ", lanes ",
                dtype.lanes, "}");
}

static std::string describeSizes(std::span<const int64_t> sizes) {
  std::string text;
  for (int64_t size : sizes)
    text += concat(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

std::string moe::runtime::describeShape(std::span<const int64_t> shape,
                                        std::optional<int64_t> rows) {
  std::string text = describeSizes(shape);
  if (!shape.empty() && (rows || shape[0] == MOE_DYNAMIC))
    text.replace(1, concat(shape[0]).size(), rows ? concat(*rows) : "?");
  return text;
}

std::string moe::runtime::describe(DLDevice device) {
  if (device.device_type == kDLCPU)
    return "the CPU";
  if (device.device_type == kDLCUDA)
    return concat("cuda:", device.device_id);
  return concat("a device of DLPack type ", int(device.device_type));
}

void moe::runtime::checkType(std::string_view label, const DLTensor &tensor,
                             DLDataType dtype, std::span<const int64_t> shape,
                             std::optional<int64_t> rows) {
  if (!isSameType(tensor.dtype, dtype))
    refuse(label, " has element type ", describeType(tensor.dtype),
           ", but must have ", describeType(dtype));
  if (tensor.ndim != std::ssize(shape))
    refuse(label, " has rank ", tensor.ndim, ", but must have shape ",
           describeShape(shape, rows));
  if (shape.empty())
    return;
  if (!tensor.shape)
    refuse(label, " has a null shape");
  std::span<const int64_t> actual(tensor.shape, shape.size());
  int64_t first = rows.value_or(shape[0]);
  if (actual[0] < 0 || (first != MOE_DYNAMIC && actual[0] != first) ||
      !std::equal(shape.begin() + 1, shape.end(), actual.begin() + 1))
    refuse(label, " has shape ", describeSizes(actual), ", but must have ",
           describeShape(shape, rows));
}

DLDevice moe::runtime::getDevice(const DLTensor &tensor) {
  DLDeviceType type = tensor.device.device_type;
  return type == kDLCPU || type == kDLCUDAHost ? DLDevice{kDLCPU, 0}
                                               : tensor.device;
}

Region Region::get(std::string_view label, void *data, uint64_t offset,
                   uint64_t bytes, size_t alignment) {
  if (bytes == 0)
    return {label, static_cast<char *>(data), 0};
  if (!data)
    refuse(label, " is a null pointer, but must hold ", bytes, " bytes");
  uintptr_t begin, end;
  if (__builtin_add_overflow(uintptr_t(data), offset, &begin) ||
      __builtin_add_overflow(begin, bytes, &end))
    refuse(label, " passes the end of the address space: it has ", bytes,
           " bytes at offset ", offset, " from ", data);
  if (begin % alignment)
    refuse(label, " starts at ", reinterpret_cast<void *>(begin),
           ", but must be aligned to ", alignment, " bytes");
  return {label, reinterpret_cast<char *>(begin), bytes};
}

void Region::checkDisjointFrom(const Region &other) const {
  uintptr_t begin = std::max(uintptr_t(data), uintptr_t(other.data));
  uintptr_t end =
      std::min(uintptr_t(data) + bytes, uintptr_t(other.data) + other.bytes);
  if (begin < end)
    refuse(label, " overlaps ", other.label, " by ", end - begin, " bytes");
}

Region moe::runtime::locate(std::string_view label, const DLTensor &tensor,
                            const Placement &placement) {
  DLDevice device = getDevice(tensor);
  if (device.device_type != placement.device.device_type ||
      device.device_id != placement.device.device_id)
    refuse(label, " is on ", describe(device), ", but must be on ",
           describe(placement.device));

  std::span<const int64_t> shape(tensor.shape, tensor.ndim);
  int64_t elementBytes = tensor.dtype.bits / 8;
  if (std::ranges::count(shape, 0))
    return Region::get(label, tensor.data, 0, 0, 1);
  auto describeLayout = [&] {
    std::string text = concat(label, " has shape ", describeSizes(shape));
    if (tensor.strides)
      text += " and strides " + describeSizes({tensor.strides, shape.size()});
    return text;
  };
  // Returns a * b + c.
  auto multiplyAdd = [&](int64_t a, int64_t b, int64_t c = 0) {
    if (__builtin_mul_overflow(a, b, &a) || __builtin_add_overflow(a, c, &a))
      refuse(describeLayout(), ", so it spans more than 2^63 bytes");
    return a;
  };

  // The stride of a size of 1 is never used, so frameworks leave anything
  // there.
  int64_t elements = 1, rowElements = 1, rowStride = 1;
  for (int i = tensor.ndim - 1; i >= 0; --i) {
    rowElements = elements;
    rowStride = tensor.strides && shape[i] > 1 ? tensor.strides[i] : elements;
    if (i == 0 && placement.allowsRowStride ? rowStride < 0
                                            : rowStride != elements)
      refuse(describeLayout(), ", but must be contiguous",
             placement.allowsRowStride
                 ? " within rows, with a row stride that is not negative"
                 : "");
    elements = multiplyAdd(shape[i] - 1, rowStride, rowElements);
  }

  size_t alignment = std::max<size_t>(placement.alignment, elementBytes);
  if (device.device_type == kDLCUDA) {
    alignment = std::max<size_t>(alignment, MOE_ABI_DEVICE_ALIGNMENT);
    int64_t step = std::gcd(multiplyAdd(rowElements, elementBytes),
                            MOE_ABI_DEVICE_ALIGNMENT);
    if (multiplyAdd(rowStride, elementBytes) % step)
      refuse(describeLayout(), ", but on CUDA its rows must be a multiple of ",
             step, " bytes apart");
  }
  Region region = Region::get(label, tensor.data, tensor.byte_offset,
                              multiplyAdd(elements, elementBytes), alignment);
  region.rowStride = rowStride;
  return region;
}
