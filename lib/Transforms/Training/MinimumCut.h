// The cheapest nodes that separate a graph's sources from its sinks.

#ifndef MOE_LIB_TRANSFORMS_TRAINING_MINIMUMCUT_H
#define MOE_LIB_TRANSFORMS_TRAINING_MINIMUMCUT_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

namespace moe {

struct CutNode {
  int64_t cost; ///< Positive.
  bool isSource, isSink;
  llvm::SmallVector<unsigned> inputs;
};

/// Every path from a source to a sink, ends included, has a node in the cut.
/// Of the cheapest such cuts, this is the one nearest to the sinks.
llvm::SmallVector<unsigned> findMinimumCut(llvm::ArrayRef<CutNode> nodes);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_TRAINING_MINIMUMCUT_H
