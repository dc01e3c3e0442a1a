// Which scalar bodies can compute several neighbouring elements at once.

#ifndef MOE_TRANSFORMS_LANES_H
#define MOE_TRANSFORMS_LANES_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "moe/Dialect/MoEOps.h"

namespace moe {

/// Whether `value` is a body's position along `loop`.
bool isLoopIndex(mlir::Value value, unsigned loop);

/// Whether the body of `op` can be emitted with lanes along `loop`. It cannot
/// if lanes would take different branches or look up unrelated elements.
bool canVectorize(mlir::linalg::GenericOp op, unsigned loop);

/// The same for an epilogue, whose lanes are columns.
bool canVectorize(MatmulStageOp op);

} // namespace moe

#endif // MOE_TRANSFORMS_LANES_H
