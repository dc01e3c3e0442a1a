// Detects CPU features through glibc, which also knows what the kernel enabled.

#include "CPUFeatures.h"
#include "Error.h"

#include <map>

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#ifndef _Bool
#define _Bool bool // glibc's header is C.
#endif
#include <sys/platform/x86.h>
#else
#include <sys/auxv.h>
#endif

#ifdef __x86_64__
/// Linux kills a process that uses AMX tiles without having asked for them.
static bool requestTileState() {
  constexpr int requestPermission = 0x1023, tileData = 18;
  return syscall(SYS_arch_prctl, requestPermission, tileData) == 0;
}

static bool isUsable(const std::string &feature) {
  const std::map<std::string, bool> active = {
      {"avx", CPU_FEATURE_ACTIVE(AVX)},
      {"avx2", CPU_FEATURE_ACTIVE(AVX2)},
      {"fma", CPU_FEATURE_ACTIVE(FMA)},
      {"f16c", CPU_FEATURE_ACTIVE(F16C)},
      {"bmi2", CPU_FEATURE_ACTIVE(BMI2)},
      {"avx512f", CPU_FEATURE_ACTIVE(AVX512F)},
      {"avx512vl", CPU_FEATURE_ACTIVE(AVX512VL)},
      {"avx512bw", CPU_FEATURE_ACTIVE(AVX512BW)},
      {"avx512dq", CPU_FEATURE_ACTIVE(AVX512DQ)},
      {"avx512bf16", CPU_FEATURE_ACTIVE(AVX512_BF16)},
      {"amx-tile", CPU_FEATURE_ACTIVE(AMX_TILE)},
      {"amx-bf16", CPU_FEATURE_ACTIVE(AMX_BF16)}};
  auto found = active.find(feature);
  return found != active.end() && found->second &&
         (!feature.starts_with("amx") || requestTileState());
}
#else
static bool isUsable(const std::string &feature) {
  return feature == "neon" && (getauxval(AT_HWCAP) & HWCAP_ASIMD);
}
#endif

void moe::runtime::requireCPUFeatures(std::span<const std::string> features) {
  std::string missing;
  for (const std::string &feature : features)
    if (!isUsable(feature))
      missing += (missing.empty() ? "" : ", ") + feature;
  if (!missing.empty())
    fail(MoeUnsupported, "the module needs ", missing,
         ", which this CPU or its kernel lacks; compile it on this machine");
}
