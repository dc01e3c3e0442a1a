// Puts arguments' values in their final place, with no second copy of them.

#ifndef MOE_TOOLS_RUN_LOADER_H
#define MOE_TOOLS_RUN_LOADER_H

#include "Bindings.h"

#include "llvm/Support/ThreadPool.h"

namespace moe {

class Loader {
public:
  explicit Loader(int threads) : pool(llvm::hardware_concurrency(threads)) {}

  /// Fills `tensor`, on any device, in the plain layout.
  llvm::Error load(const Binding &binding, const Tensor &tensor);

  /// Fills `packed`, a few experts at a time, as `argument` of `function`.
  llvm::Error pack(const Binding &binding, const MoeFunction *function,
                   size_t argument, const Tensor &packed);

private:
  /// Runs `body` for 0 to `count` - 1, and returns the first one's error.
  llvm::Error forEach(int64_t count,
                      llvm::function_ref<llvm::Error(int64_t)> body);
  llvm::Error read(const Binding &binding, int64_t offset, int64_t bytes,
                   char *out);

  llvm::DefaultThreadPool pool;
};

} // namespace moe

#endif // MOE_TOOLS_RUN_LOADER_H
