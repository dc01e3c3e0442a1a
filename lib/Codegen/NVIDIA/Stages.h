// The kernels of each kind of stage.

#ifndef MOE_LIB_CODEGEN_NVIDIA_STAGES_H
#define MOE_LIB_CODEGEN_NVIDIA_STAGES_H

#include "DeviceKernel.h"

namespace moe::nvidia {

Launch generateMatmul(Host &host, DeviceModule &device, MatmulStageOp op);
Launch generateRoute(Host &host, DeviceModule &device, RouteOp op);

/// Some of one expert's rows, as i32. There may be none, or fewer than none.
struct RowTile {
  Val expert, firstRow, rows;
};

/// Finds tile `number` when each of a stage's groups is cut into tiles of
/// `height` rows. Every warp finds it for itself, from the counts on the
/// device.
RowTile findRowTile(Kernel &kernel, MatmulStageOp op, int height, Val number);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_STAGES_H
