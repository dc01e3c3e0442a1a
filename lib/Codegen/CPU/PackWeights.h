// Reads plain weights, and packs them for the microkernel.

#ifndef MOE_LIB_CODEGEN_CPU_PACKWEIGHTS_H
#define MOE_LIB_CODEGEN_CPU_PACKWEIGHTS_H

#include "../KernelBuilder.h"
#include "MatmulPlan.h"

namespace moe::cpu {

/// One expert's plain weights for one product.
struct PlainMatrix {
  /// The address of a weight.
  Ptr at(Val column, Val depth) const {
    return data + (column * columnStride + depth * depthStride);
  }

  Ptr data;
  int64_t columnStride, depthStride;
};

/// Describes a matrix of `weights`, an operand of a stage, that is at `data`.
PlainMatrix getPlainMatrix(const MatmulPlan &plan, mlir::Value weights,
                           Ptr data);

/// Some vectors of a matrix, over some units of depth.
struct PackRange {
  Val firstVector, vectors, firstUnit, units;
};

/// Packs `range`, each vector `vectorBytes` after the last. Depths past the
/// matrix are zero; columns past it hold anything.
void packWeights(KernelBuilder &kb, const MatmulPlan &plan, PlainMatrix matrix,
                 PackRange range, Ptr packed, Val vectorBytes);

/// A matrix with a row for each depth. The rows may lie anywhere.
struct DepthRows {
  llvm::function_ref<Ptr(Val depth)> getRow;
  Val depth;
  int64_t width, columnStride;
  /// Whether nothing else fetches the rows before they are read.
  bool isCold = false;
};

/// Packs `range` in line, as `packWeights` does, but with each unit `unitBytes`
/// after the last. Elements are converted to those of `packed`.
void packAlongWidth(KernelBuilder &kb, const TileShape &tile,
                    const DepthRows &matrix, const PackRange &range, Ptr packed,
                    Val vectorBytes, Val unitBytes);

/// Turns a packed unit of weights into one of rows, in place.
void transposeUnit(KernelBuilder &kb, const TileShape &tile, Ptr unit);

/// Hands `use` a function that reads one unit of a row that is dense along the
/// depth, as zeros past its end. `use` is emitted for whole and partial units.
void withUnitLoader(KernelBuilder &kb, const MatmulPlan &plan, Val unit,
                    llvm::function_ref<void(llvm::function_ref<Val(Ptr)>)> use);

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_PACKWEIGHTS_H
