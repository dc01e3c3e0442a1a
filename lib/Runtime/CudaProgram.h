// A module's kernels, loaded on one GPU.

#ifndef MOE_RUNTIME_CUDAPROGRAM_H
#define MOE_RUNTIME_CUDAPROGRAM_H

#include "CudaDevice.h"
#include "Manifest.h"
#include "moe/ModuleABI.h"

#include <memory>

namespace moe::runtime {

class CudaProgram {
public:
  /// `manifest` must outlive the program.
  CudaProgram(const CudaDevice &device, const Manifest &manifest,
              const char *ptx);

  /// Completes `call` and lets `entry` enqueue its kernels on `stream`.
  void run(MoeAbiRun *entry, const MoeAbiCall &call, void *stream) const;

  /// Waits for `stream`, then reports and clears the faults.
  void checkFaults(void *stream) const;

private:
  struct Call;
  /// Hands a resource back to the driver.
  struct Release {
    void operator()(void *resource) const;

    const CudaDevice *device;
    cuda::Result (*release)(void *);
  };

  void launch(void *stream, int64_t kernel, int64_t blocks,
              const int64_t *arguments, int64_t count) const;
  void clearFaults() const;

  const CudaDevice &device;
  const Manifest &manifest;
  std::unique_ptr<void, Release> module, faults;
  std::vector<cuda::Handle> kernels;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CUDAPROGRAM_H
