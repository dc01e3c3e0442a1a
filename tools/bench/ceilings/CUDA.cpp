// Measures a GPU's ceilings with small PTX kernels, which the driver compiles.

#include "Ceilings.h"
#include "CudaDevice.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <span>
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
// Each warpgroup multiplies its own 64 rows by the block's 256 columns.
constexpr int warpgroupThreads = 128, wgmmaRows = 64, wgmmaColumns = 256,
              wgmmasPerStep = 4, wgmmaFlop = wgmmaRows * wgmmaColumns * 16 * 2,
              wgmmaSums = wgmmaRows * wgmmaColumns / warpgroupThreads;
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
      << "  .reg .f32 %factor, %sum<" << wgmmaSums << ">;\n"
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

/// `count` registers in a row, as a vector operand.
std::string registers(const char *name, int first, int count) {
  std::string operand = runtime::concat('{', name, first);
  for (int index = first + 1; index < first + count; ++index)
    operand += runtime::concat(", ", name, index);
  return operand + '}';
}

std::string quad(const char *name, int index) {
  return registers(name, 4 * index, 4);
}

/// Repeats `instructions` on `count` sums, and runs `finish` before it reads
/// them.
void emitLoop(std::ostream &ptx, int count, int instructions,
              void (*emitInstruction)(std::ostream &, int index),
              const char *finish = "") {
  // Sums that started alike could be merged.
  for (int sum = 0; sum < count; ++sum)
    ptx << "  mov.f32 %sum" << sum << ", " << sum << ".0;\n";
  ptx << "step:\n";
  for (int index = 0; index < instructions; ++index)
    emitInstruction(ptx, index);
  ptx << "  sub.u32 %steps, %steps, 1;\n  setp.ne.u32 %again, %steps, 0;\n  "
         "@%again bra step;\n"
      << finish;
  for (int sum = 1; sum < count; ++sum)
    ptx << "  add.f32 %sum0, %sum0, %sum" << sum << ";\n";
  ptx << "  mov.b32 %word0, %sum0;\n";
}

void emitArithmeticKernel(std::ostream &ptx, const char *name, int instructions,
                          void (*emitInstruction)(std::ostream &, int index)) {
  beginKernel(ptx, name);
  emitLoop(ptx, sums, instructions, emitInstruction);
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

/// Leaves descriptors of two tiles in `%rows` and `%columns`. They hold random
/// numbers, since regular ones draw less power and so run at a higher clock.
void emitRandomTiles(std::ostream &ptx) {
  constexpr int rowBytes = 128, rowsTileBytes = wgmmaRows * rowBytes,
                columnsTileBytes = wgmmaColumns * rowBytes,
                bytes = columnsTileBytes +
                        blockThreads / warpgroupThreads * rowsTileBytes;
  ptx << "  .shared .align 1024 .b8 tiles[" << bytes << "];\n"
      << "  .reg .b32 %tiles, %offset, %address, %hash, %shifted;\n"
      << "  .reg .b64 %rows, %columns, %rowsAtDepth, %columnsAtDepth;\n"
      << "  .reg .pred %accumulate;\n"
      << "  setp.ne.u32 %accumulate, %steps, 0;\n"
      << "  mov.u32 %tiles, tiles;\n"
      << "  shl.b32 %offset, %thread, 2;\n"
      << "draw:\n"
      << "  mad.lo.u32 %hash, %offset, 0x9e3779b1, %bits;\n"
      << "  shr.u32 %shifted, %hash, 15;\n"
      << "  xor.b32 %hash, %hash, %shifted;\n"
      << "  mul.lo.u32 %hash, %hash, 0x85ebca6b;\n"
      // Two bf16 values, with any sign and mantissa and one of four exponents.
      << "  and.b32 %hash, %hash, 0x81ff81ff;\n"
      << "  or.b32 %hash, %hash, 0x3c003c00;\n"
      << "  add.u32 %address, %tiles, %offset;\n"
      << "  st.shared.b32 [%address], %hash;\n"
      << "  add.u32 %offset, %offset, " << 4 * blockThreads << ";\n"
      << "  setp.lt.u32 %again, %offset, " << bytes << ";\n"
      << "  @%again bra draw;\n"
      << "  fence.proxy.async.shared::cta;\n"
      << "  bar.sync 0;\n";

  // A descriptor has the address in units of 16 bytes. The constant says that
  // rows lie along the depth, in swizzled groups of 8 by 128 bytes.
  auto describe = [&](const char *descriptor, const char *address) {
    ptx << "  bfe.u32 %shifted, " << address << ", 4, 14;\n"
        << "  cvt.u64.u32 " << descriptor << ", %shifted;\n"
        << "  or.b64 " << descriptor << ", " << descriptor
        << ", 0x4000004000000000;\n";
  };
  describe("%columns", "%tiles");
  // The shuffle tells ptxas that the whole warp has one descriptor.
  ptx << "  div.u32 %address, %thread, " << warpgroupThreads << ";\n"
      << "  shfl.sync.idx.b32 %address, %address, 0, 31, -1;\n"
      << "  mad.lo.u32 %address, %address, " << rowsTileBytes << ", %tiles;\n"
      << "  add.u32 %address, %address, " << columnsTileBytes << ";\n";
  describe("%rows", "%address");
}

/// A step is one group of wgmmas, which runs while the next is issued.
void emitWgmma(std::ostream &ptx, int index) {
  if (index == 0)
    ptx << "  wgmma.fence.sync.aligned;\n";
  ptx << "  add.u64 %rowsAtDepth, %rows, " << 2 * index << ";\n"
      << "  add.u64 %columnsAtDepth, %columns, " << 2 * index << ";\n"
      << "  wgmma.mma_async.sync.aligned.m" << wgmmaRows << 'n' << wgmmaColumns
      << "k16.f32.bf16.bf16 " << registers("%sum", 0, wgmmaSums)
      << ", %rowsAtDepth, %columnsAtDepth, %accumulate, 1, 1, 0, 0;\n";
  if (index == wgmmasPerStep - 1)
    ptx << "  wgmma.commit_group.sync.aligned;\n"
        << "  wgmma.wait_group.sync.aligned 1;\n";
}

void emitWgmmaKernel(std::ostream &ptx, const char *name) {
  beginKernel(ptx, name);
  emitRandomTiles(ptx);
  emitLoop(ptx, wgmmaSums, wgmmasPerStep, emitWgmma,
           "  wgmma.wait_group.sync.aligned 0;\n");
  endKernel(ptx);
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
  bool isHopper = device.getComputeCapability() == 90;
  cuda::Handle module;
  driver.loadModule(&module, ceilingKernels(isHopper).c_str(), /*options=*/0,
                    nullptr, nullptr);
  unsigned memoryBlocks = effort.readBytes / blockBytes;
  void *buffer = device.allocate(effort.readBytes);

  auto timeOnce = [&](const char *name, unsigned blocks) {
    cuda::Handle kernel;
    driver.getFunction(&kernel, module, name);
    int steps = effort.loopSteps;
    void *arguments[] = {&buffer, &steps};
    auto launch = [&] {
      driver.launch(kernel, blocks, 1, 1, blockThreads, 1, 1, /*sharedBytes=*/0,
                    /*stream=*/nullptr, arguments, nullptr);
    };
    launch(); // Keeps the GPU busy while the timed launch is queued.
    return device.time(/*stream=*/nullptr, launch) / 1e3;
  };
  auto bestSeconds = [&](const char *name, unsigned blocks) {
    std::vector<double> trials(effort.trials);
    std::ranges::generate(trials, [&] { return timeOnce(name, blocks); });
    return std::ranges::min(trials);
  };
  // The mean of the later half, when the clock has settled.
  auto sustainedSeconds = [&](const char *name, unsigned blocks) {
    using Clock = std::chrono::steady_clock;
    auto end =
        Clock::now() + std::chrono::duration<double>(effort.sustainedSeconds);
    std::vector<double> trials;
    do
      trials.push_back(timeOnce(name, blocks));
    while (Clock::now() < end);
    auto later = std::span(trials).subspan(trials.size() / 2);
    return std::reduce(later.begin(), later.end()) / double(later.size());
  };

  unsigned blocks =
      std::min(memoryBlocks,
               unsigned(blocksPerMultiprocessor * device.getMultiprocessors()));
  double threadSteps = double(blocks) * blockThreads * effort.loopSteps;
  Ceilings ceilings{.device = device.getInfo().name,
                    .hasBf16Instructions = true};
  ceilings.f32 = {
      threadSteps * fmasPerStep * 2 / bestSeconds("f32_loop", blocks), "fma"};
  bestSeconds("fill", memoryBlocks);
  ceilings.read = {double(memoryBlocks) * blockBytes /
                       bestSeconds("read", memoryBlocks),
                   "16-byte loads"};
  // Last, since it lowers the clock.
  int threadStepFlop = isHopper ? wgmmasPerStep * wgmmaFlop / warpgroupThreads
                                : mmasPerStep * mmaFlop / warpThreads;
  ceilings.bf16 = {threadSteps * threadStepFlop /
                       sustainedSeconds("bf16_loop", blocks),
                   isHopper ? "wgmma" : "mma.sync"};
  return ceilings;
}

} // namespace

std::string ceilingKernels(bool isHopper) {
  std::ostringstream ptx;
  ptx << (isHopper ? ".version 8.0\n.target sm_90a\n"
                   : ".version 7.0\n.target sm_80\n")
      << ".address_size 64\n";
  emitArithmeticKernel(ptx, "f32_loop", fmasPerStep, emitFma);
  if (isHopper)
    emitWgmmaKernel(ptx, "bf16_loop");
  else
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
