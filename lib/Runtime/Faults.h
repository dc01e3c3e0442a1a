// What kernels found wrong in the caller's data.

#ifndef MOE_RUNTIME_FAULTS_H
#define MOE_RUNTIME_FAULTS_H

#include "Error.h"
#include "moe/ModuleABI.h"

#include <algorithm>
#include <array>

namespace moe::runtime {

using Faults = std::array<MoeAbiFault, MoeAbiNumFaultKinds>;

inline bool isAnyRaised(const Faults &faults) {
  return std::ranges::any_of(faults, &MoeAbiFault::raised);
}

/// Names all that are raised.
inline std::string describe(const Faults &faults) {
  constexpr const char *subjects[] = {"an expert id", "a slot",
                                      "a group's count"};
  static_assert(std::size(subjects) == MoeAbiNumFaultKinds);
  std::string message;
  for (size_t kind = 0; kind < faults.size(); ++kind)
    if (faults[kind].raised)
      message += concat(message.empty() ? "" : "; ", subjects[kind], " of ",
                        faults[kind].value, " is out of range");
  return message;
}

inline void reportFaults(const Faults &faults) {
  if (isAnyRaised(faults))
    fail(MoeDataFault, describe(faults));
}

} // namespace moe::runtime

#endif // MOE_RUNTIME_FAULTS_H
