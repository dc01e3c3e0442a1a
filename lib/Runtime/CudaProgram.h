// A module's kernels, loaded on one GPU.

#ifndef MOE_RUNTIME_CUDAPROGRAM_H
#define MOE_RUNTIME_CUDAPROGRAM_H

#include "CudaCall.h"
#include "CudaDevice.h"
#include "Manifest.h"

#include <span>

namespace moe::runtime {

class CudaProgram {
public:
  /// `manifest` must outlive the program.
  CudaProgram(const CudaDevice &device, const Manifest &manifest,
              const char *ptx);

  /// Is told the name of each kernel, just after it has been enqueued.
  using Observer = std::function<void(const char *name)>;

  const CudaDevice &getDevice() const { return device; }
  MoeAbiFault *getFaults() const {
    return static_cast<MoeAbiFault *>(faults.get());
  }

  /// Completes `call` and lets `entry` enqueue its kernels on `stream`.
  void run(MoeAbiRun *entry, const ActiveCall &call, void *stream,
           const Observer &observer = {}, CudaTrace *trace = nullptr) const;

  /// As moeFunctionTrace of `given`, from which `call` was made.
  void trace(MoeAbiRun *entry, const ActiveCall &call, const MoeCall &given,
             MoeEventCallback *report, void *context) const;

  /// Waits for `stream`, then reports and clears the faults.
  void checkFaults(void *stream) const;

private:
  struct Call;

  void launch(const CudaCall &call, int64_t kernel, int64_t blocks,
              std::span<const MoeAbiTensorMap> maps,
              std::span<const int64_t> arguments) const;
  void clearFaults() const;

  const CudaDevice &device;
  const Manifest &manifest;
  CudaDevice::Resource module, faults;
  std::vector<cuda::Handle> kernels;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CUDAPROGRAM_H
