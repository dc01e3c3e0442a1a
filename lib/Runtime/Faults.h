// What kernels found wrong in the caller's data.

#ifndef MOE_RUNTIME_FAULTS_H
#define MOE_RUNTIME_FAULTS_H

#include "Error.h"
#include "moe/ModuleABI.h"

#include <array>

namespace moe::runtime {

using Faults = std::array<MoeAbiFault, MoeAbiNumFaultKinds>;

/// Fails if any fault is raised, naming them all.
inline void reportFaults(const Faults &faults) {
  constexpr const char *subjects[] = {"an expert id", "a slot",
                                      "a group's count"};
  static_assert(std::size(subjects) == MoeAbiNumFaultKinds);
  std::string message;
  for (size_t kind = 0; kind < faults.size(); ++kind)
    if (faults[kind].raised)
      message += concat(message.empty() ? "" : "; ", subjects[kind], " of ",
                        faults[kind].value, " is out of range");
  if (!message.empty())
    fail(MoeDataFault, message);
}

} // namespace moe::runtime

#endif // MOE_RUNTIME_FAULTS_H
