// Measures a GPU's ceilings with small PTX kernels, which the driver compiles.

#include "Ceilings.h"
#include "CudaDevice.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace moe::bench {
namespace {

using runtime::CudaDevice;
namespace cuda = runtime::cuda;

constexpr int blockThreads = 256, warpThreads = 32, blocksPerMultiprocessor = 4;
constexpr int sums = 32, fmasPerStep = 128, mmasPerStep = sums / 4,
              mmaFlop = 16 * 8 * 16 * 2;
constexpr int vectorBytes = 16, vectorsPerThread = 4;
constexpr int blockBytes = blockThreads * vectorsPerThread * vectorBytes;

/// Every kernel takes the buffer and a count of steps. `%own` points at the
/// thread's first vector in its block's part of the buffer, and `%bits` is a
/// value near 0.01, as f32 or as a pair of bf16, that differs among threads.
void beginKernel(std::ostream &ptx, const char *name) {
  ptx << ".visible .entry " << name
      << "(.param .u64 buffer, .param .u32 count) {\n"
      << "  .reg .pred %again, %unlikely;\n"
      << "  .reg .b32 %steps, %thread, %block, %bits;\n"
      << "  .reg .b32 %word<" << 4 * vectorsPerThread << ">;\n"
      << "  .reg .f32 %factor, %sum<" << sums << ">;\n"
      << "  .reg .b64 %buffer, %own;\n"
      << "  ld.param.u64 %buffer, [buffer];\n"
      << "  cvta.to.global.u64 %buffer, %buffer;\n"
      << "  ld.param.u32 %steps, [count];\n"
      << "  mov.u32 %thread, %tid.x;\n"
      << "  mov.u32 %block, %ctaid.x;\n"
      << "  mad.wide.u32 %own, %block, " << blockBytes << ", %buffer;\n"
      << "  mad.wide.u32 %own, %thread, " << vectorBytes << ", %own;\n"
      << "  mad.lo.u32 %bits, %block, " << blockThreads << ", %thread;\n"
      << "  mul.lo.u32 %bits, %bits, 0x9e3779b1;\n"
      << "  and.b32 %bits, %bits, 0x807f807f;\n"
      << "  or.b32 %bits, %bits, 0x3c003c00;\n"
      << "  mov.b32 %factor, %bits;\n";
}

/// Ends a kernel with a store that depends on `%word0`, so that the work behind
/// it cannot be dropped, and that is as good as never done.
void endKernel(std::ostream &ptx) {
  ptx << R"(  setp.eq.u32 %unlikely, %word0, 0x7fedcba9;
  @%unlikely st.global.b32 [%buffer], %word0;
  ret;
}
)";
}

/// Four registers in a row, as a vector operand.
std::string quad(const char *name, int index) {
  int first = 4 * index;
  return runtime::concat('{', name, first, ", ", name, first + 1, ", ", name,
                         first + 2, ", ", name, first + 3, '}');
}

void emitArithmeticKernel(std::ostream &ptx, const char *name, int instructions,
                          void (*emitInstruction)(std::ostream &, int index)) {
  beginKernel(ptx, name);
  // Sums that started alike could be merged.
  for (int sum = 0; sum < sums; ++sum)
    ptx << "  mov.f32 %sum" << sum << ", " << sum << ".0;\n";
  ptx << "step:\n";
  for (int index = 0; index < instructions; ++index)
    emitInstruction(ptx, index);
  ptx << "  sub.u32 %steps, %steps, 1;\n  setp.ne.u32 %again, %steps, 0;\n  "
         "@%again bra step;\n";
  for (int sum = 1; sum < sums; ++sum)
    ptx << "  add.f32 %sum0, %sum0, %sum" << sum << ";\n";
  ptx << "  mov.b32 %word0, %sum0;\n";
  endKernel(ptx);
}

void emitFma(std::ostream &ptx, int index) {
  ptx << "  fma.rn.f32 %sum" << index % sums << ", %factor, %factor, %sum"
      << index % sums << ";\n";
}

void emitMma(std::ostream &ptx, int index) {
  ptx << "  mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      << quad("%sum", index)
      << ", {%bits, %bits, %bits, %bits}, {%bits, %bits}, "
      << quad("%sum", index) << ";\n";
}

void emitMemoryKernels(std::ostream &ptx) {
  constexpr int stride = blockThreads * vectorBytes;
  beginKernel(ptx, "fill");
  for (int vector = 0; vector < vectorsPerThread; ++vector)
    ptx << "  st.global.v4.b32 [%own+" << vector * stride
        << "], {%bits, %thread, %block, %bits};\n";
  ptx << "  ret;\n}\n";

  beginKernel(ptx, "read");
  for (int vector = 0; vector < vectorsPerThread; ++vector)
    ptx << "  ld.global.nc.v4.b32 " << quad("%word", vector) << ", [%own+"
        << vector * stride << "];\n";
  for (int word = 1; word < 4 * vectorsPerThread; ++word)
    ptx << "  xor.b32 %word0, %word0, %word" << word << ";\n";
  endKernel(ptx);
}

Ceilings measure(const CudaDevice &device, const Effort &effort) {
  if (device.getComputeCapability() < 80)
    throw std::runtime_error(runtime::concat("the GPU is sm_",
                                             device.getComputeCapability(),
                                             ", but sm_80 or later is needed"));

  // The module and the buffer go when the process does.
  CudaDevice::Scope scope(device);
  const cuda::Driver &driver = cuda::getDriver();
  cuda::Handle module;
  driver.loadModule(&module, ceilingKernels().c_str(), /*options=*/0, nullptr,
                    nullptr);
  unsigned memoryBlocks = effort.readBytes / blockBytes;
  void *buffer = device.allocate(effort.readBytes);

  auto bestSeconds = [&](const char *name, unsigned blocks) {
    cuda::Handle kernel;
    driver.getFunction(&kernel, module, name);
    int steps = effort.loopSteps;
    void *arguments[] = {&buffer, &steps};
    auto launch = [&] {
      driver.launch(kernel, blocks, 1, 1, blockThreads, 1, 1, /*sharedBytes=*/0,
                    /*stream=*/nullptr, arguments, nullptr);
    };
    std::vector<double> milliseconds(effort.trials);
    for (double &trial : milliseconds) {
      launch(); // Keeps the GPU busy while the timed launch is queued.
      trial = device.time(/*stream=*/nullptr, launch);
    }
    return std::ranges::min(milliseconds) / 1e3;
  };

  unsigned blocks =
      std::min(memoryBlocks,
               unsigned(blocksPerMultiprocessor * device.getMultiprocessors()));
  double threadSteps = double(blocks) * blockThreads * effort.loopSteps;
  Ceilings ceilings{.device = device.getInfo().name,
                    .hasBf16Instructions = true};
  ceilings.f32 = {
      threadSteps * fmasPerStep * 2 / bestSeconds("f32_loop", blocks), "fma"};
  ceilings.bf16 = {threadSteps / warpThreads * mmasPerStep * mmaFlop /
                       bestSeconds("bf16_loop", blocks),
                   "mma.sync"};
  bestSeconds("fill", memoryBlocks);
  ceilings.read = {double(memoryBlocks) * blockBytes /
                       bestSeconds("read", memoryBlocks),
                   "16-byte loads"};
  return ceilings;
}

} // namespace

std::string ceilingKernels() {
  std::ostringstream ptx;
  ptx << ".version 7.0\n.target sm_80\n.address_size 64\n";
  emitArithmeticKernel(ptx, "f32_loop", fmasPerStep, emitFma);
  emitArithmeticKernel(ptx, "bf16_loop", mmasPerStep, emitMma);
  emitMemoryKernels(ptx);
  return ptx.str();
}

Ceilings measureCUDA(const Effort &effort) try {
  return measure(CudaDevice::get(/*ordinal=*/0), effort);
} catch (const MoeError &error) {
  throw std::runtime_error(error.message);
}

} // namespace moe::bench
