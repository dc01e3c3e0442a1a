// Allocates and moves tensors through the runtime.

#include "Tensor.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/Support/MathExtras.h"

using namespace llvm;
using namespace moe;

constexpr std::pair<DType, DLDataTypeCode> typeCodes[] = {
    {DType::F64, kDLFloat},   {DType::F32, kDLFloat}, {DType::F16, kDLFloat},
    {DType::BF16, kDLBfloat}, {DType::I64, kDLInt},   {DType::I32, kDLInt},
    {DType::I8, kDLInt},      {DType::U8, kDLUInt}};

DType moe::toDType(DLDataType dtype) {
  for (auto [candidate, code] : typeCodes)
    if (code == dtype.code && getBitWidth(candidate) == dtype.bits)
      return candidate;
  llvm_unreachable("the runtime loads no module with another type");
}

DLDataType moe::toDLPack(DType dtype) {
  for (auto [candidate, code] : typeCodes)
    if (candidate == dtype)
      return {uint8_t(code), uint8_t(getBitWidth(dtype)), 1};
  llvm_unreachable("the runtime loads no module with another type");
}

Error moe::toError(MoeStatus status) {
  if (!status)
    return Error::success();
  Error error = createStringError(Twine(moeStatusGetMessage(status)));
  moeStatusDestroy(status);
  return error;
}

void Tensor::Free::operator()(char *data) const {
  // It fails only on a broken GPU, which the run has already reported.
  moeStatusDestroy(moeDeviceFree(device, data));
}

uint64_t Tensor::getNumBytes() const {
  uint64_t bytes = getBitWidth(dtype) / 8;
  for (uint64_t size : shape)
    bytes = SaturatingMultiply(bytes, size);
  return bytes;
}

DLTensor Tensor::view() const {
  return {.data = getData(),
          .device = getDevice(),
          .ndim = int(shape.size()),
          .dtype = toDLPack(dtype),
          .shape = const_cast<int64_t *>(shape.data())};
}

std::vector<DLTensor> moe::getViews(ArrayRef<Tensor> tensors) {
  std::vector<DLTensor> views;
  for (const Tensor &tensor : tensors)
    views.push_back(tensor.view());
  return views;
}

Error Tensor::allocate() {
  void *memory;
  MoeStatus status = moeDeviceAllocate(getDevice(), getNumBytes(), &memory);
  data.reset(static_cast<char *>(memory));
  return toError(status);
}

Error Tensor::poison() {
  return toError(moeDeviceFill(getDevice(), getData(), 0xFF, getNumBytes()));
}

Expected<Tensor> Tensor::download() const {
  Tensor copy(hostDevice, dtype, shape);
  if (Error error = allocateAll(&copy))
    return error;
  if (Error error = toError(moeDeviceDownload(getDevice(), copy.getData(),
                                              getData(), getNumBytes())))
    return error;
  return copy;
}

uint64_t moe::countBytes(ArrayRef<Tensor *> tensors) {
  uint64_t bytes = 0;
  for (const Tensor *tensor : tensors)
    bytes = SaturatingAdd(bytes, tensor->getNumBytes());
  return bytes;
}

Error moe::checkFits(uint64_t bytes, DLDevice device, uint64_t available,
                     int ranks) {
  if (bytes <= available)
    return Error::success();
  return makeError(
      "the run needs {0}{1:F2} GB of {2} memory{3}, but only {4:F2} GB is "
      "available",
      bytes == UINT64_MAX ? "over " : "", bytes / 1e9,
      device.device_type == kDLCPU ? "host" : "GPU",
      ranks > 1 ? formatv(" for {0} ranks", ranks).str() : "", available / 1e9);
}

Error moe::allocateAll(ArrayRef<Tensor *> tensors) {
  uint64_t bytes = countBytes(tensors);
  if (bytes == 0)
    return Error::success();
  DLDevice device = tensors[0]->getDevice();
  MoeDeviceInfo info;
  if (Error error = toError(moeDeviceGetInfo(device, &info)))
    return error;
  if (Error error = checkFits(bytes, device, info.availableBytes))
    return error;
  for (Tensor *tensor : tensors)
    if (Error error = tensor->allocate())
      return error;
  return Error::success();
}
