// A GPU, reached through its primary context, which CUDA frameworks share.

#ifndef MOE_RUNTIME_CUDADEVICE_H
#define MOE_RUNTIME_CUDADEVICE_H

#include "CudaDriver.h"
#include "Device.h"

#include <memory>
#include <vector>

namespace moe::runtime {

class CudaDevice final : public Device {
public:
  /// Opens the device on first use. It stays open until the process ends.
  static const CudaDevice &get(int ordinal);

  /// As getComputeCapability, but without the time and memory of opening it.
  static int findComputeCapability(int ordinal);

  /// Makes the device current on this thread, and restores the caller's after.
  class Scope {
  public:
    explicit Scope(const CudaDevice &device);
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;
    ~Scope();
  };

  /// Hands a resource back to the driver.
  struct Release {
    void operator()(void *resource) const;

    const CudaDevice *device;
    cuda::Result (*release)(void *);
  };
  using Resource = std::unique_ptr<void, Release>;

  Resource own(void *resource, const cuda::Entry<void *> &release) const {
    return {resource, Release{this, release.unchecked}};
  }

  MoeDeviceInfo getInfo() const override;
  void *allocate(size_t bytes) const override;
  void free(void *memory) const override;
  void upload(void *memory, const void *host, size_t bytes) const override;
  void download(void *host, const void *memory, size_t bytes) const override;
  void fill(void *memory, uint8_t value, size_t bytes) const override;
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

/// Times consecutive stretches of a stream's work, by events between them. The
/// device must be current.
class Stopwatch {
public:
  Stopwatch(const CudaDevice &device, void *stream);

  /// Ends a stretch with the work enqueued so far.
  void lap();
  /// Waits for the last stretch, and returns the milliseconds of each.
  std::vector<double> read() const;

private:
  const CudaDevice &device;
  void *stream;
  std::vector<CudaDevice::Resource> events;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CUDADEVICE_H
