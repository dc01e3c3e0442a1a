// Fetches what an epilogue in registers reads, before it is needed.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUEINPUTS_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUEINPUTS_H

#include "Boxes.h"
#include "Instructions.h"

namespace moe::nvidia::hopper {

/// Each warp has its own, and all its threads make each call.
class EpilogueInputs {
public:
  /// `boxes` and `arrived`, which expects one arrival, are the warp's own.
  EpilogueInputs(DeviceKernel &kernel, const Stage &stage, Ptr boxes,
                 Barrier arrived);

  /// Loads the stage's `rowInputs`.
  Vals loadRow(Val row, Val expert) const;

  /// Starts to copy a run of the stage's `boxedInputs`, if it `exists`. The
  /// last has been taken.
  void request(Val exists, Val firstRow, Val firstColumn) const;
  /// Waits for that run. Gives the pieces of each of `ins`, or none.
  llvm::SmallVector<Vals> take() const;

private:
  Box getBox(const BoxedMatrix &matrix, int number) const;

  Kernel &kernel;
  KernelBuilder &kb;
  const Stage &stage;
  Ptr boxes;
  Barrier arrived;
  Ptr parity;
  Vals maps;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_EPILOGUEINPUTS_H
