// A GPU, reached through its primary context, which CUDA frameworks share.

#ifndef MOE_RUNTIME_CUDADEVICE_H
#define MOE_RUNTIME_CUDADEVICE_H

#include "CudaDriver.h"
#include "Device.h"

namespace moe::runtime {

class CudaDevice final : public Device {
public:
  /// Opens the device on first use. It stays open until the process ends.
  static const CudaDevice &get(int ordinal);

  /// Makes the device current on this thread, and restores the caller's after.
  class Scope {
  public:
    explicit Scope(const CudaDevice &device);
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;
    ~Scope();
  };

  MoeDeviceInfo getInfo() const override;
  void *allocate(size_t bytes) const override;
  void free(void *memory) const override;
  void upload(void *memory, const void *host, size_t bytes) const override;
  void download(void *host, const void *memory, size_t bytes) const override;
  void synchronize(void *stream) const override;
  double time(void *stream, const std::function<void()> &work) const override;

  /// As in the name of an architecture: 90 for sm_90.
  int getComputeCapability() const { return computeCapability; }
  int getMultiprocessors() const { return multiprocessors; }

private:
  explicit CudaDevice(int ordinal);

  const cuda::Driver &driver = cuda::getDriver();
  int handle, computeCapability, multiprocessors;
  cuda::Handle context;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CUDADEVICE_H
