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

  /// How many GPUs the process sees.
  static int count();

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

/// A point in a stream's work. The device must be current.
class CudaEvent {
public:
  explicit CudaEvent(const CudaDevice &device,
                     unsigned flags = cuda::EventWithoutTime);

  /// Moves the point to the end of what `stream` has been given so far.
  void record(void *stream) const;
  /// Holds the later work of `stream` back until the point as it is now.
  void holdBack(void *stream) const;
  bool isReached() const;
  /// Waits for the point. Both events must have been made with flags of 0.
  double getMillisecondsSince(const CudaEvent &earlier) const;

private:
  CudaDevice::Resource event;
};

/// Hands out memory, and frees none before its own end, since freeing waits for
/// the whole GPU. The device must be current.
class CudaArena {
public:
  enum Kind { OnDevice, Pinned };

  CudaArena(const CudaDevice &device, Kind kind, size_t initialBytes);

  std::byte *take(size_t bytes);
  /// Lets what was taken be taken again.
  void reset() { used = 0; }

private:
  void addBlock(size_t bytes);

  const CudaDevice &device;
  Kind kind;
  std::vector<CudaDevice::Resource> blocks;
  /// Of the last block.
  size_t size = 0, used = 0;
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
  std::vector<CudaEvent> events;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CUDADEVICE_H
