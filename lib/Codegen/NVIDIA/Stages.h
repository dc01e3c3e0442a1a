// The kernels of each kind of stage.

#ifndef MOE_LIB_CODEGEN_NVIDIA_STAGES_H
#define MOE_LIB_CODEGEN_NVIDIA_STAGES_H

#include "DeviceKernel.h"

namespace moe::nvidia {

Launch generateMatmul(Host &host, DeviceModule &device, MatmulStageOp op);
/// The launch that precedes a stage with `zero_dead_rows`, whatever its kernel.
Launch generateDeadRows(Host &host, DeviceModule &device, MatmulStageOp op);
Launch generateRows(Host &host, DeviceModule &device, RowStageOp op);
Launch generateTeams(Host &host, DeviceModule &device, mlir::Operation *stage,
                     llvm::StringRef role, Val items, Backend::TeamBody body);

/// Enqueues up to two launches, the first of which may include a row stage.
void runRoute(Host &host, DeviceModule &device, RouteOp op);
/// Whether `op` is such a stage, and so needs no launch of its own.
bool joinsRoute(RowStageOp op);
Val getRouteScratchBytes(Host &host, RouteOp op);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_STAGES_H
