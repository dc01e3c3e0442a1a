// Multiplies tiles in shared memory, with the sums in registers.

#ifndef MOE_LIB_CODEGEN_NVIDIA_MULTIPLIER_H
#define MOE_LIB_CODEGEN_NVIDIA_MULTIPLIER_H

#include "MatmulPlan.h"
#include "SharedTile.h"

namespace moe::nvidia {

/// What a `Multiplier` is given.
struct Operands {
  /// The one type of both, if they go to tensor cores; or null.
  mlir::Type tensorCoreElement;
  /// Whether the tile is [depth, row] or [depth, column], not the reverse.
  bool rowsDepthFirst, weightsDepthFirst;
};

class Multiplier {
public:
  static std::unique_ptr<Multiplier>
  create(KernelBuilder &kb, const Operands &operands, const TilePlan &tile);
  virtual ~Multiplier() = default;

  /// Adds one step of depth to this thread's sums.
  virtual Vals multiply(const SharedTile &rows, const SharedTile &weights,
                        Vals sums) const = 0;

  /// Hands over this thread's sums, as vectors of neighbouring columns. If the
  /// tile spans several slices, the rows of each follow those of the last.
  using Sink = llvm::function_ref<void(Val row, Val column, Val sums)>;
  virtual void drain(llvm::ArrayRef<Val> sums, Sink sink) const = 0;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_MULTIPLIER_H
