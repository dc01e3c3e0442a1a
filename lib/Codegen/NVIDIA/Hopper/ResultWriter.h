// Takes what an epilogue in registers yields to the stage's results.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_RESULTWRITER_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_RESULTWRITER_H

#include "Boxes.h"
#include "Product.h"

namespace moe::nvidia::hopper {

/// A warp's rows, of which `rows.rows` are live, and 64 of their columns.
struct Run {
  RowTile rows;
  Val rowInTile, firstColumn;
};

class ResultWriter {
public:
  /// The result that the next stage multiplies goes to `kept`, if it is given.
  ResultWriter(DeviceKernel &kernel, const Stage &stage, const Staging &staging,
               std::optional<KeptRows> kept);

  /// `evaluate` gives what the epilogue yields for a piece. Whole boxes are
  /// still on their way when this returns.
  void write(llvm::function_ref<Vals(size_t piece)> evaluate,
             const Run &run) const;

private:
  /// One of the boxes that a run fills.
  struct Target {
    const BoxedMatrix *matrix;
    /// None if it is kept.
    std::optional<Val> map;
    /// Among its matrix's boxes.
    int number;
  };

  llvm::SmallVector<Box> takeBoxes(llvm::ArrayRef<Target> batch,
                                   const Run &run) const;
  Val getPiece(const BoxedMatrix &matrix, const Vals &yielded) const;
  void store(const Box &box, const Target &target, const Run &run) const;

  Kernel &kernel;
  KernelBuilder &kb;
  const Stage &stage;
  Warp warp;
  Staging staging;
  std::optional<KeptRows> kept;
  llvm::SmallVector<Target> targets;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_RESULTWRITER_H
