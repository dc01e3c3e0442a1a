// A combine that runs inside the kernel of the matmul before it.
//
// When every block has stored its tiles of a band, one more warpgroup in each
// block sums the band's columns for the tokens that its wave completed. It
// finds the rows in L2, and drops them from there before they are written to
// memory. The sums are those of the combine's own kernel, in the same order.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_SUMMATION_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_SUMMATION_H

#include "../DeviceKernel.h"
#include "TileWalk.h"

namespace moe::nvidia::hopper {

class Summation {
public:
  Summation(DeviceKernel &kernel, const Stage &stage, const Plan &plan,
            const TileWalk &walk);

  /// One for each band, in the host's scratch memory. They start at zero.
  static int64_t countCounters(const Stage &stage, const Plan &plan) {
    return plan.getMostWaves(stage) * plan.getColumnTiles(stage);
  }

  /// A consumer warp has started all its stores of a band.
  void leaveBand(Val band) const;
  /// It waits for them, and tells the other blocks of the bands it has left.
  void announce() const;
  /// All the work of warpgroup `group`.
  void run(Val group) const;

private:
  void sumBand(Val firstToken, Val tokens, Val firstColumn) const;
  void discardRows(Val token, Val column) const;

  Kernel &kernel;
  KernelBuilder &kb;
  const Stage &stage;
  const Plan &plan;
  const TileWalk &walk;
  RowStageOp combine;
  mutable RouteOp route;
  Warp warp;
  Ptr counters, bandsLeft, bandsAnnounced;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_SUMMATION_H
