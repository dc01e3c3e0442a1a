// Flushes a GPU's cache with a compiled layer that sums a large tensor.

#include "CacheFlusher.h"
#include "Binder.h"

using namespace llvm;
using namespace moe;

/// L2 is not strictly least-recently-used, so one cacheful would not do.
constexpr int64_t cachesInTensor = 4, passes = 4;

constexpr int64_t rowBytes = 4096 * sizeof(float);
constexpr StringLiteral readerSource = R"mlir(
func.func @flush_cache(%x: tensor<?x4096xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x4096xf32>
  %zeros = tensor.splat %zero[%rows] : tensor<?xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<?x4096xf32>)
      outs(%zeros : tensor<?xf32>) dimensions = [1]
  return %sums : tensor<?xf32>
})mlir";

Expected<std::unique_ptr<CacheFlusher>>
CacheFlusher::create(const MoeDeviceInfo &device, int gpu, int threads) {
  auto flusher = std::make_unique<CacheFlusher>();
  // The portable kernels never let the next one start early.
  if (Error error = Layer::open({readerSource, "<the cache flusher>"},
                                {.target = "cuda:sm_80", .gpu = gpu})
                        .moveInto(flusher->reader))
    return error;
  // An emulator has no cache, and would take many seconds.
  int64_t rows = isEmulator(device.name)
                     ? 1
                     : cachesInTensor * device.cacheBytes / rowBytes;
  if (Error error =
          bindArguments(flusher->reader, {.random = true, .tokens = rows})
              .moveInto(flusher->bindings))
    return error;
  if (Error error = Execution::prepare(flusher->reader, flusher->bindings,
                                       {.threads = threads})
                        .moveInto(flusher->execution))
    return error;
  return flusher;
}

Error CacheFlusher::enqueue() {
  for (int pass = 0; pass < passes; ++pass)
    if (Error error = execution->enqueue())
      return error;
  return Error::success();
}
