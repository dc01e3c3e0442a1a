// Estimates how long a plan takes on an H100.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_COSTMODEL_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_COSTMODEL_H

#include "Plan.h"

namespace moe::nvidia::hopper {

/// In microseconds, for `rows` under uniform routing. A chained plan includes
/// the next matmul, and a summed one is credited with the combine's own kernel.
/// The general plan is never expected to win.
double estimateTime(const Stage &stage, const Plan &plan, double rows);

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_COSTMODEL_H
