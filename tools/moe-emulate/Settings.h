// What the moe-emulate command tells the stand-in driver, and the devices that
// it can imitate.

#ifndef MOE_EMULATE_SETTINGS_H
#define MOE_EMULATE_SETTINGS_H

#include <cstdint>
#include <optional>
#include <string_view>

namespace moe::emulator {

inline constexpr const char *archVariable = "MOE_EMULATE_ARCH";
inline constexpr const char *completionVariable = "MOE_EMULATE_COMPLETION";
inline constexpr const char *gpusVariable = "MOE_EMULATE_GPUS";
inline constexpr const char *multiprocessorsVariable =
    "MOE_EMULATE_MULTIPROCESSORS";
inline constexpr const char *seedVariable = "MOE_EMULATE_SEED";
inline constexpr const char *stepLimitVariable = "MOE_EMULATE_STEP_LIMIT";
inline constexpr const char *traceVariable = "MOE_EMULATE_TRACE";
/// Names a file to which every process of the command appends its faults.
inline constexpr const char *faultsVariable = "MOE_EMULATE_FAULTS";

inline constexpr const char *visibleGpusVariable = "CUDA_VISIBLE_DEVICES";

inline constexpr unsigned maxGpus = 64;

struct Architecture {
  std::string_view name;
  int capability; // 10 * major + minor
  int multiprocessors;
  int threadsPerMultiprocessor;
  int blocksPerMultiprocessor;
  int sharedKiBPerBlock;
  int l2MiB;
  int memoryGiB;
};

/// The A100, A10, L4 and H100.
inline constexpr Architecture architectures[] = {
    {"sm_80", 80, 108, 2048, 32, 163, 40, 80},
    {"sm_86", 86, 72, 1536, 16, 99, 6, 24},
    {"sm_89", 89, 58, 1536, 24, 99, 48, 24},
    {"sm_90a", 90, 132, 2048, 32, 227, 50, 80},
};

inline const Architecture *findArchitecture(std::string_view name) {
  for (const Architecture &architecture : architectures)
    if (architecture.name == name)
      return &architecture;
  return nullptr;
}

/// When asynchronous work completes.
enum class Completion { Early, Late, Mixed };

inline std::optional<Completion> findCompletion(std::string_view name) {
  if (name == "early")
    return Completion::Early;
  if (name == "late")
    return Completion::Late;
  return name == "mixed" ? std::optional(Completion::Mixed) : std::nullopt;
}

struct Settings {
  const Architecture &architecture;
  int multiprocessors;
  Completion completion;
  uint64_t stepLimit;
};

} // namespace moe::emulator

#endif
