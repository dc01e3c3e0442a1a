// A rank's place among the ranks that run a layer.

#ifndef MOE_TOOLS_COMPILE_GRID_H
#define MOE_TOOLS_COMPILE_GRID_H

#include "moe-c/Runtime.h"

#include "llvm/Support/FormatVariadic.h"

namespace moe {

struct Grid : MoeGrid {
  int countRanks() const { return expert * tensor; }
  int countShards() const { return sequence ? countRanks() : expert; }
  bool hasSeveralRanks() const { return countRanks() > 1; }

  int getExpertRun(int rank) const { return rank / tensor; }
  int getTensorSlice(int rank) const { return rank % tensor; }
  int getShard(int rank) const { return sequence ? rank : getExpertRun(rank); }

  /// The options that ask for it.
  std::string describe() const {
    return llvm::formatv("--expert-parallel {0} --tensor-parallel {1}{2}",
                         expert, tensor,
                         sequence ? " --sequence-parallel" : "");
  }
};

} // namespace moe

#endif // MOE_TOOLS_COMPILE_GRID_H
