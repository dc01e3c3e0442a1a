// Reads or generates arguments in parallel, and packs or uploads them.

#include "Loader.h"

#include "moe/Checkpoint/Files.h"

using namespace llvm;
using namespace moe;

/// The values on their way to being packed or uploaded, unless one matrix is
/// larger.
constexpr int64_t stagingBytes = 16 << 20;
/// One thread's work: a huge page, so that no two threads wait to fault one in.
constexpr int64_t chunkBytes = 2 << 20;

Error Loader::forEach(int64_t count, function_ref<Error(int64_t)> body) {
  if (count == 1)
    return body(0);
  std::vector<std::optional<std::string>> failures(count);
  for (int64_t i = 0; i < count; ++i)
    pool.async([&, i] {
      if (Error error = body(i))
        failures[i] = toString(std::move(error));
    });
  pool.wait();
  for (const std::optional<std::string> &failure : failures)
    if (failure)
      return makeError("{0}", *failure);
  return Error::success();
}

Error Loader::read(const Binding &binding, int64_t offset, int64_t bytes,
                   char *out) {
  int64_t elementBytes = getBitWidth(binding.dtype) / 8;
  return forEach(divideCeil(bytes, chunkBytes), [&](int64_t chunk) {
    int64_t start = chunk * chunkBytes;
    return binding.read((offset + start) / elementBytes,
                        std::min(chunkBytes, bytes - start) / elementBytes,
                        out + start);
  });
}

Error Loader::load(const Binding &binding, const Tensor &tensor) {
  int64_t bytes = tensor.getNumBytes();
  if (tensor.isOnHost())
    return read(binding, 0, bytes, tensor.getData());

  Tensor staging(hostDevice, DType::U8, std::min(bytes, stagingBytes));
  if (Error error = staging.allocate())
    return error;
  for (int64_t start = 0; start < bytes; start += stagingBytes) {
    int64_t size = std::min(stagingBytes, bytes - start);
    if (Error error = read(binding, start, size, staging.getData()))
      return error;
    if (Error error = toError(moeDeviceUpload(tensor.getDevice(),
                                              tensor.getData() + start,
                                              staging.getData(), size)))
      return error;
  }
  return Error::success();
}

Error Loader::pack(const Binding &binding, const MoeFunction *function,
                   size_t argument, const Tensor &packed) {
  Shape oneMatrix = binding.shape;
  if (oneMatrix.size() == 3)
    oneMatrix[0] = 1;
  Tensor matrix(hostDevice, binding.dtype, oneMatrix);
  int64_t matrixBytes = matrix.getNumBytes(), matrices = packed.getShape()[0];
  int64_t step =
      std::max<int64_t>(stagingBytes / std::max<int64_t>(matrixBytes, 1), 1);
  Tensor staging(hostDevice, DType::U8,
                 {std::min(step, matrices), matrixBytes});
  if (Error error = staging.allocate())
    return error;

  for (int64_t first = 0; first < matrices; first += step) {
    int64_t count = std::min(step, matrices - first);
    if (Error error = read(binding, first * matrixBytes, count * matrixBytes,
                           staging.getData()))
      return error;
    // On these threads: the runtime's would go on spinning beside them.
    auto packOne = [&](int64_t i) {
      DLTensor source = matrix.view(), target = packed.view();
      source.data = staging.getData() + i * matrixBytes;
      return toError(moeFunctionPack(function, argument, &source, first + i,
                                     &target, /*threads=*/1));
    };
    if (Error error = forEach(count, packOne))
      return error;
  }
  return Error::success();
}
