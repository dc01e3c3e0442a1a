// Takes an outer product's f32 sums to its result.

#ifndef MOE_LIB_CODEGEN_NVIDIA_OUTERSUMS_H
#define MOE_LIB_CODEGEN_NVIDIA_OUTERSUMS_H

#include "DeviceKernel.h"
#include "OuterPlan.h"
#include "SharedTile.h"

namespace moe::nvidia {

class OuterSums {
public:
  OuterSums(Kernel &kernel, const OuterPlan &plan);

  Val getParts() const { return parts; }

  /// Writes the rectangle of `staged` sums whose corner is that of `place`: to
  /// the result, or to scratch memory if there are several parts. This is
  /// `thread` of the `threads` that do.
  void write(const SharedTile &staged, const OuterTile &place, Val thread,
             int threads) const;

  /// The kernel that adds up the parts. With only one it has no blocks.
  static Launch generateTotal(Host &host, DeviceModule &device,
                              const OuterPlan &plan);

private:
  /// The sums of neighbouring columns, which may be past an edge.
  struct Run {
    Val expert, row, column, isInside, sums;
  };
  Ptr locatePartial(Val part, const Run &run) const;
  void finish(llvm::ArrayRef<Run> runs) const;

  Kernel &kernel;
  KernelBuilder &kb;
  const OuterPlan &plan;
  int lanes;
  Val parts;
  Ptr partialSums;
};

/// The element of a result, or of `onto`, whether or not it has experts.
Vals getOuterIndices(const OuterPlan &plan, Val expert, Val row, Val column);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_OUTERSUMS_H
