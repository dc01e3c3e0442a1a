// Whether this CPU can run a module's instructions.

#ifndef MOE_RUNTIME_CPUFEATURES_H
#define MOE_RUNTIME_CPUFEATURES_H

#include <span>
#include <string>

namespace moe::runtime {

/// Fails unless the process can use all of `features`, which are LLVM's names.
/// Asks the kernel for those that need its permission.
void requireCPUFeatures(std::span<const std::string> features);

} // namespace moe::runtime

#endif // MOE_RUNTIME_CPUFEATURES_H
