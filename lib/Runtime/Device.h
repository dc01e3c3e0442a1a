// Memory and timing, behind one interface for the CPU and for GPUs.

#ifndef MOE_RUNTIME_DEVICE_H
#define MOE_RUNTIME_DEVICE_H

#include "moe-c/Runtime.h"

#include <functional>

namespace moe::runtime {

/// The methods behave as the moeDevice functions of the C API, but are never
/// asked for 0 bytes.
class Device {
public:
  virtual MoeDeviceInfo getInfo() const = 0;
  virtual void *allocate(size_t bytes) const = 0;
  virtual void free(void *memory) const = 0;
  virtual void upload(void *memory, const void *host, size_t bytes) const = 0;
  virtual void download(void *host, const void *memory, size_t bytes) const = 0;
  virtual void fill(void *memory, uint8_t value, size_t bytes) const = 0;
  virtual void synchronize(void *stream) const = 0;
  virtual double time(void *stream,
                      const std::function<void()> &work) const = 0;

protected:
  ~Device() = default;
};

const Device &getHostDevice();

} // namespace moe::runtime

#endif // MOE_RUNTIME_DEVICE_H
