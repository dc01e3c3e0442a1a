// Finds a layer's arguments in files, or makes them up.

#ifndef MOE_TOOLS_RUN_BINDER_H
#define MOE_TOOLS_RUN_BINDER_H

#include "Bindings.h"

namespace moe {

struct BindingOptions {
  /// Each may be empty.
  std::string inputs, weights;
  /// Whether what no file holds is generated.
  bool random;
  std::optional<int64_t> tokens;
  uint64_t seed;
  /// The tokens of each shard, unless they are to be spread evenly.
  std::vector<int64_t> shardTokens;
};

/// Finds every argument, whole, and checks its type and shape. It reads no
/// values.
llvm::Expected<Bindings> bindArguments(const Layer &layer,
                                       const BindingOptions &options);

} // namespace moe

#endif // MOE_TOOLS_RUN_BINDER_H
