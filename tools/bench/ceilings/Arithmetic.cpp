// The multiply-add loops, in assembly so that no optimiser can change their
// work. Each has enough independent sums to hide the instruction's latency.

#include "Arithmetic.h"

#include <array>

#if defined(__x86_64__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace moe::bench {
namespace {

/// Values near 0.01, whether read as f32 or as bf16. Zeros would draw less
/// power than real data, and so allow a higher clock.
alignas(64) constexpr auto factors = [] {
  std::array<uint32_t, 256> values{};
  for (uint32_t i = 0; i < values.size(); ++i)
    values[i] = 0x3c003c00 | ((i + 1) * 2654435761U & 0x807f807f);
  return values;
}();

} // namespace

#if defined(__x86_64__)
namespace {

constexpr int sums = 14;

// Registers 0 to 13 hold the sums, and 14 and 15 the factors.
#define MOE_VECTOR_LOOP(INSTRUCTION, REGISTER)                                 \
  asm volatile(".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"                \
               "  vmovups 64*\\r(%1), %%" REGISTER "\\r\n"                     \
               ".endr\n"                                                       \
               ".p2align 6\n"                                                  \
               "1:\n"                                                          \
               ".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n"                      \
               "  " INSTRUCTION " %%" REGISTER "14, %%" REGISTER               \
               "15, %%" REGISTER "\\r\n"                                       \
               ".endr\n"                                                       \
               "  dec %0\n"                                                    \
               "  jnz 1b\n"                                                    \
               "  vzeroupper"                                                  \
               : "+r"(steps)                                                   \
               : "r"(factors.data())                                           \
               : "cc", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4",       \
                 "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",     \
                 "xmm12", "xmm13", "xmm14", "xmm15")

void runAVX2(int64_t steps) { MOE_VECTOR_LOOP("vfmadd231ps", "ymm"); }
void runAVX512(int64_t steps) { MOE_VECTOR_LOOP("vfmadd231ps", "zmm"); }
void runAVX512BF16(int64_t steps) { MOE_VECTOR_LOOP("vdpbf16ps", "zmm"); }

/// The operand of ldtilecfg, for eight tiles of 16 rows of 64 bytes.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t rowBytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

void runAMX(int64_t steps) {
  static constexpr TileConfig config;
  asm volatile("  ldtilecfg %1\n"
               ".irp r,4,5,6,7\n"
               "  tileloadd (%2,%3), %%tmm\\r\n"
               ".endr\n"
               "1:\n"
               "  tdpbf16ps %%tmm6, %%tmm4, %%tmm0\n"
               "  tdpbf16ps %%tmm7, %%tmm4, %%tmm1\n"
               "  tdpbf16ps %%tmm6, %%tmm5, %%tmm2\n"
               "  tdpbf16ps %%tmm7, %%tmm5, %%tmm3\n"
               "  dec %0\n"
               "  jnz 1b\n"
               "  tilerelease"
               : "+r"(steps)
               : "m"(config), "r"(factors.data()), "r"(int64_t(64))
               : "cc", "memory");
}

/// Linux lets a process use the tile registers only after it has asked.
bool requestTileRegisters() {
  constexpr int requestPermission = 0x1023, tileData = 18;
  return syscall(SYS_arch_prctl, requestPermission, tileData) == 0;
}

} // namespace

std::vector<ArithmeticLoop> supportedArithmeticLoops() {
  std::vector<ArithmeticLoop> loops;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    loops.push_back({"AVX2", Operands::F32, sums * 8 * 2, runAVX2});
  if (__builtin_cpu_supports("avx512f"))
    loops.push_back({"AVX-512", Operands::F32, sums * 16 * 2, runAVX512});
  if (__builtin_cpu_supports("avx512bf16"))
    loops.push_back(
        {"AVX512-BF16", Operands::BF16, sums * 32 * 2, runAVX512BF16});
  if (__builtin_cpu_supports("amx-bf16") && requestTileRegisters())
    loops.push_back({"AMX", Operands::BF16, 4 * 16 * 16 * 32 * 2, runAMX});
  return loops;
}

#elif defined(__aarch64__)
namespace {

constexpr int sums = 22;

// v0 and v1 hold the factors. v8 to v15 belong to the caller.
#define MOE_SUM_REGISTERS                                                      \
  "2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"

void runNEON(int64_t steps) {
  asm volatile(".irp r,0,1," MOE_SUM_REGISTERS "\n"
               "  ldr q\\r, [%1, 16*\\r]\n"
               ".endr\n"
               "1:\n"
               ".irp r," MOE_SUM_REGISTERS "\n"
               "  fmla v\\r\\().4s, v0.4s, v1.4s\n"
               ".endr\n"
               "  subs %0, %0, 1\n"
               "  b.ne 1b"
               : "+r"(steps)
               : "r"(factors.data())
               : "cc", "memory", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7",
                 "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24",
                 "v25", "v26", "v27", "v28", "v29", "v30", "v31");
}

} // namespace

std::vector<ArithmeticLoop> supportedArithmeticLoops() {
  return {{"NEON", Operands::F32, sums * 4 * 2, runNEON}};
}

#else
std::vector<ArithmeticLoop> supportedArithmeticLoops() { return {}; }
#endif

} // namespace moe::bench
