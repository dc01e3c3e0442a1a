// What ran when on a rank, and the file of --timeline.

#ifndef MOE_TOOLS_RUN_TIMELINE_H
#define MOE_TOOLS_RUN_TIMELINE_H

#include "Execution.h"

namespace moe {

/// The events of each function of a step. Their times count from a barrier.
using Timeline = std::vector<std::vector<Event>>;

/// Collective. Runs the step to warm up, and then traces it.
llvm::Expected<Timeline> recordTimeline(const Layer &layer,
                                        const Bindings &bindings,
                                        ExecutionOptions options);

/// Collective. The root writes the timelines of all ranks, in Chrome's format.
llvm::Error writeTimeline(const Layer &layer, const Timeline &timeline,
                          llvm::StringRef path);

} // namespace moe

#endif // MOE_TOOLS_RUN_TIMELINE_H
