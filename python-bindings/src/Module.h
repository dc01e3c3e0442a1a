// A loaded module and its functions.

#ifndef MOE_PYTHON_MODULE_H
#define MOE_PYTHON_MODULE_H

#include "Tensor.h"

#include <map>
#include <mutex>
#include <thread>

namespace moe::python {

/// The scratch memory of calls on one CUDA stream, which run in turn.
struct StreamWorkspace {
  /// Held while a call is enqueued, lest the kernels of two be interleaved.
  std::mutex mutex;
  /// The last is in use. Kernels and graphs may still refer to the others.
  std::vector<std::shared_ptr<void>> blocks;
  size_t bytes = 0;
};

class Module {
public:
  explicit Module(const nb::bytes &code);

  const MoeModule *get() const { return handle.get(); }
  const MoeModuleInfo &getInfo() const { return *moeModuleGetInfo(get()); }
  /// Needs the GIL.
  StreamWorkspace &getWorkspace(DLDevice device, void *stream, size_t bytes);

private:
  std::map<std::tuple<int, void *, std::thread::id>, StreamWorkspace>
      workspaces;
  std::unique_ptr<MoeModule, void (*)(MoeModule *)> handle{nullptr,
                                                           moeModuleDestroy};
};

struct Function {
  const MoeFunctionInfo &getInfo() const { return *moeFunctionGetInfo(handle); }

  nb::object owner;
  Module *module;
  const MoeFunction *handle;
};

/// Adds the methods that make or size a call.
void bindCalls(nb::class_<Function> &function);

} // namespace moe::python

#endif // MOE_PYTHON_MODULE_H
