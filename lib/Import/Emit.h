// Builds the IR of one MoE block.

#ifndef MOE_LIB_IMPORT_EMIT_H
#define MOE_LIB_IMPORT_EMIT_H

#include "Weights.h"

namespace moe::importer {

/// The module is not yet verified. Its locations hold names for its values.
mlir::OwningOpRef<mlir::ModuleOp> emitLayer(mlir::MLIRContext &context,
                                            const Layer &layer,
                                            const Weights &weights);

} // namespace moe::importer

#endif // MOE_LIB_IMPORT_EMIT_H
