// Opens GPUs, and moves memory and measures time on them.

#include "CudaDevice.h"

#include <algorithm>
#include <map>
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

int CudaDevice::count() {
  const cuda::Driver &driver = cuda::getDriver();
  driver.init(/*flags=*/0);
  int count;
  driver.countDevices(&count);
  if (count == 0)
    cuda::failWith(cuda::ErrorNoDevice, driver.countDevices.symbol);
  return count;
}

static int findHandle(int ordinal) {
  int count = CudaDevice::count(), handle;
  if (ordinal < 0 || ordinal >= count)
    fail(MoeUnsupported, "there is no cuda:", ordinal,
         "; the number of GPUs is ", count);
  cuda::getDriver().getDevice(&handle, ordinal);
  return handle;
}

static int getAttribute(int handle, int attribute) {
  int value;
  cuda::getDriver().getDeviceAttribute(&value, attribute, handle);
  return value;
}

int CudaDevice::findComputeCapability(int ordinal) {
  int handle = findHandle(ordinal);
  return getAttribute(handle, cuda::DeviceCapabilityMajor) * 10 +
         getAttribute(handle, cuda::DeviceCapabilityMinor);
}

CudaDevice::CudaDevice(int ordinal)
    : handle(findHandle(ordinal)),
      computeCapability(findComputeCapability(ordinal)),
      multiprocessors(getAttribute(handle, cuda::DeviceMultiprocessors)) {
  driver.retainPrimaryContext(&context, handle);
}

CudaDevice::Scope::Scope(const CudaDevice &device) {
  device.driver.pushContext(device.context);
}

CudaDevice::Scope::~Scope() {
  cuda::Handle popped; // After a push, this fails only if the driver is gone.
  cuda::getDriver().popContext.unchecked(&popped);
}

void CudaDevice::Release::operator()(void *resource) const {
  try {
    Scope scope(*device);
    release(resource);
  } catch (...) {
    // The context is gone, as at exit, and has taken the resource with it.
  }
}

MoeDeviceInfo CudaDevice::getInfo() const {
  Scope scope(*this);
  MoeDeviceInfo info{};
  size_t available, total;
  driver.getDeviceName(info.name, sizeof(info.name) - 1, handle);
  driver.getMemoryInfo(&available, &total);
  info.availableBytes = available;
  info.cacheBytes = getAttribute(handle, cuda::DeviceL2Bytes);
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

void CudaDevice::fill(void *memory, uint8_t value, size_t bytes) const {
  Scope scope(*this);
  driver.fillBytes(memory, value, bytes);
  driver.synchronizeStream(nullptr);
}

void CudaDevice::synchronize(void *stream) const {
  Scope scope(*this);
  driver.synchronizeStream(stream);
}

double CudaDevice::time(void *stream, const std::function<void()> &work) const {
  Scope scope(*this);
  Stopwatch stopwatch(*this, stream);
  work();
  stopwatch.lap();
  return stopwatch.read().front();
}

CudaEvent::CudaEvent(const CudaDevice &device, unsigned flags) {
  const cuda::Driver &driver = cuda::getDriver();
  cuda::Handle created;
  driver.createEvent(&created, flags);
  event = device.own(created, driver.destroyEvent);
}

void CudaEvent::record(void *stream) const {
  cuda::getDriver().recordEvent(event.get(), stream);
}

void CudaEvent::holdBack(void *stream) const {
  cuda::getDriver().enqueueWait(stream, event.get(), /*flags=*/0);
}

bool CudaEvent::isReached() const {
  const auto &query = cuda::getDriver().queryEvent;
  cuda::Result result = query.unchecked(event.get());
  if (result != cuda::Success && result != cuda::ErrorNotReady)
    cuda::failWith(result, query.symbol);
  return result == cuda::Success;
}

double CudaEvent::getMillisecondsSince(const CudaEvent &earlier) const {
  const cuda::Driver &driver = cuda::getDriver();
  driver.synchronizeEvent(event.get());
  float milliseconds;
  driver.getElapsedTime(&milliseconds, earlier.event.get(), event.get());
  return milliseconds;
}

CudaArena::CudaArena(const CudaDevice &device, Kind kind, size_t initialBytes)
    : device(device), kind(kind) {
  addBlock(initialBytes);
}

void CudaArena::addBlock(size_t bytes) {
  const cuda::Driver &driver = cuda::getDriver();
  if (kind == OnDevice) {
    blocks.push_back(device.own(device.allocate(bytes), driver.free));
  } else {
    void *memory;
    driver.allocatePinned(&memory, bytes);
    blocks.push_back(device.own(memory, driver.freePinned));
  }
  size = bytes;
  used = 0;
}

std::byte *CudaArena::take(size_t bytes) {
  if (bytes > size - used)
    addBlock(std::max(bytes, 2 * size));
  used += bytes;
  return static_cast<std::byte *>(blocks.back().get()) + used - bytes;
}

Stopwatch::Stopwatch(const CudaDevice &device, void *stream)
    : device(device), stream(stream) {
  lap();
}

void Stopwatch::lap() {
  events.emplace_back(device, /*flags=*/0).record(stream);
}

std::vector<double> Stopwatch::read() const {
  std::vector<double> times;
  for (size_t i = 1; i < events.size(); ++i)
    times.push_back(events[i].getMillisecondsSince(events[i - 1]));
  return times;
}
