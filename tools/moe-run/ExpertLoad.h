// The work of --load.

#ifndef MOE_TOOLS_RUN_EXPERTLOAD_H
#define MOE_TOOLS_RUN_EXPERTLOAD_H

#include "Timeline.h"

namespace moe {

/// Collective. Prints the rows of each expert and rank, for each routing in the
/// step's first function.
llvm::Error printExpertLoad(const Layer &layer, const Timeline &timeline,
                            llvm::raw_ostream &report);

} // namespace moe

#endif // MOE_TOOLS_RUN_EXPERTLOAD_H
