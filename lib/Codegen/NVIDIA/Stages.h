// The kernels of each kind of stage.

#ifndef MOE_LIB_CODEGEN_NVIDIA_STAGES_H
#define MOE_LIB_CODEGEN_NVIDIA_STAGES_H

#include "DeviceKernel.h"

namespace moe::nvidia {

Launch generateMatmul(Host &host, DeviceModule &device, MatmulStageOp op);
Launch generateRoute(Host &host, DeviceModule &device, RouteOp op);
Launch generateRows(Host &host, DeviceModule &device, RowStageOp op);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_STAGES_H
