// Opens GPUs, and moves memory and measures time on them.

#include "CudaDevice.h"

#include <map>
#include <memory>
#include <mutex>

using namespace moe::runtime;

const CudaDevice &CudaDevice::get(int ordinal) {
  static std::mutex mutex;
  // Never destroyed, since a caller's own destructors may still free modules.
  static auto &devices = *new std::map<int, CudaDevice>;
  std::lock_guard lock(mutex);
  auto found = devices.find(ordinal);
  if (found == devices.end())
    found = devices.emplace(ordinal, CudaDevice(ordinal)).first;
  return found->second;
}

CudaDevice::CudaDevice(int ordinal) {
  driver.init(/*flags=*/0);
  int count, major, minor;
  driver.countDevices(&count);
  if (ordinal < 0 || ordinal >= count)
    fail(MoeUnsupported, "there is no cuda:", ordinal,
         "; the number of GPUs is ", count);
  driver.getDevice(&handle, ordinal);
  driver.getDeviceAttribute(&major, cuda::DeviceCapabilityMajor, handle);
  driver.getDeviceAttribute(&minor, cuda::DeviceCapabilityMinor, handle);
  computeCapability = major * 10 + minor;
  driver.getDeviceAttribute(&multiprocessors, cuda::DeviceMultiprocessors,
                            handle);
  driver.retainPrimaryContext(&context, handle);
}

CudaDevice::Scope::Scope(const CudaDevice &device) {
  device.driver.pushContext(device.context);
}

CudaDevice::Scope::~Scope() {
  cuda::Handle popped; // After a push, this fails only if the driver is gone.
  cuda::getDriver().popContext.unchecked(&popped);
}

MoeDeviceInfo CudaDevice::getInfo() const {
  Scope scope(*this);
  MoeDeviceInfo info{};
  size_t available, total;
  driver.getDeviceName(info.name, sizeof(info.name) - 1, handle);
  driver.getMemoryInfo(&available, &total);
  info.availableBytes = available;
  return info;
}

void *CudaDevice::allocate(size_t bytes) const {
  Scope scope(*this);
  void *memory;
  if (cuda::Result result = driver.allocate.unchecked(&memory, bytes))
    cuda::failWith(result, concat("allocating ", bytes, " bytes on the GPU"));
  return memory;
}

void CudaDevice::free(void *memory) const {
  Scope scope(*this);
  driver.free(memory);
}

void CudaDevice::upload(void *memory, const void *host, size_t bytes) const {
  Scope scope(*this);
  driver.upload(memory, host, bytes);
  // The copy may be only staged, and not every stream would wait for it.
  driver.synchronizeStream(nullptr);
}

void CudaDevice::download(void *host, const void *memory, size_t bytes) const {
  Scope scope(*this);
  driver.download(host, const_cast<void *>(memory), bytes);
}

void CudaDevice::synchronize(void *stream) const {
  Scope scope(*this);
  driver.synchronizeStream(stream);
}

double CudaDevice::time(void *stream, const std::function<void()> &work) const {
  Scope scope(*this);
  auto createEvent = [&] {
    cuda::Handle event;
    driver.createEvent(&event, /*flags=*/0);
    return std::unique_ptr<void, cuda::Result (*)(cuda::Handle)>(
        event, driver.destroyEvent.unchecked);
  };
  auto start = createEvent(), stop = createEvent();
  driver.recordEvent(start.get(), stream);
  work();
  driver.recordEvent(stop.get(), stream);
  driver.synchronizeEvent(stop.get());
  float milliseconds;
  driver.getElapsedTime(&milliseconds, start.get(), stop.get());
  return milliseconds;
}
