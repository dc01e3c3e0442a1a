// One function of a loaded module.

#ifndef MOE_RUNTIME_FUNCTION_H
#define MOE_RUNTIME_FUNCTION_H

#include "CudaGraph.h"
#include "Manifest.h"
#include "moe/ModuleABI.h"

/// The methods behave as the moeFunction functions of the C API.
struct MoeFunction {
  MoeFunction(const MoeModule &module, size_t index);
  MoeFunction(const MoeFunction &) = delete;
  MoeFunction &operator=(const MoeFunction &) = delete;

  const MoeFunctionInfo &getInfo() const { return info; }
  bool canOverwrite(size_t result, size_t argument) const;
  void getResultShape(const MoeCall &call, size_t result, int64_t *shape) const;
  size_t getWorkspaceSize(const MoeCall &call) const;
  int64_t getReceiveRows(const MoeCall &call) const;
  void run(const MoeCall &call) const;
  void profile(const MoeCall &call, MoeKernelCallback *report,
               void *context) const;
  void trace(const MoeCall &call, MoeEventCallback *report,
             void *context) const;
  MoeGraph capture(const MoeCall &call) const;
  void pack(size_t argument, const DLTensor &source, int64_t first,
            const DLTensor &packed, int threads) const;

private:
  class CheckedCall;

  template <typename Body>
  auto withChecked(const MoeCall &call, const Body &body) const;

  const MoeModule &module;
  const moe::runtime::FunctionSpec &spec;
  MoeAbiRun *runEntry;
  MoeAbiWorkspace *workspaceEntry;
  /// For each argument; null if it cannot be packed.
  std::vector<MoeAbiPack *> packEntries;
  /// The arguments, then the results.
  std::vector<MoeTensorInfo> tensors;
  MoeFunctionInfo info;
};

#endif // MOE_RUNTIME_FUNCTION_H
