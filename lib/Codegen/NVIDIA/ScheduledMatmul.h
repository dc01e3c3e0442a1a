// Runs a matmul stage by the plan that its schedule has for a call's rows.

#ifndef MOE_LIB_CODEGEN_NVIDIA_SCHEDULEDMATMUL_H
#define MOE_LIB_CODEGEN_NVIDIA_SCHEDULEDMATMUL_H

#include "DeviceKernel.h"
#include "Schedule.h"

namespace moe::nvidia {

int64_t getMatmulScratchBytes(const Schedule::Entry &entry);

/// Generates a kernel for each plan, and launches one. Gives whether that one
/// also does the combine.
Val runMatmul(Host &host, DeviceModule &device, const Schedule::Entry &entry);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_SCHEDULEDMATMUL_H
