// The CPU as a device.

#include "Device.h"
#include "Error.h"

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sys/mman.h>

using namespace moe::runtime;

/// Returns what follows the colon on the first line that starts with `key`.
static std::string readField(const char *path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);)
    if (size_t colon = line.find(": ");
        line.starts_with(key) && colon != line.npos)
      return line.substr(colon + 2);
  return "";
}

static uint64_t getAvailableBytes() {
  uint64_t available = UINT64_MAX, kilobytes, limit;
  if (std::istringstream(readField("/proc/meminfo", "MemAvailable")) >>
      kilobytes)
    available = kilobytes * 1024;
  // In a container, /proc/meminfo describes the whole host.
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    available = std::min(available, limit);
  return available;
}

namespace {
class HostDevice final : public Device {
public:
  MoeDeviceInfo getInfo() const override {
    MoeDeviceInfo info{.availableBytes = getAvailableBytes()};
    std::string name = readField("/proc/cpuinfo", "model name");
    (name.empty() ? "CPU" : name).copy(info.name, sizeof(info.name) - 1);
    return info;
  }

  void *allocate(size_t bytes) const override {
    constexpr size_t hugePage = 2 << 20;
    bool isLarge = bytes >= hugePage;
    void *memory;
    if (posix_memalign(&memory, isLarge ? hugePage : MOE_BUFFER_ALIGNMENT,
                       bytes))
      fail(MoeOutOfMemory, "cannot allocate ", bytes, " bytes on the CPU");
    // Small pages would break the hardware's prefetch of weights every 4 KB.
    // It is only advice, so a refusal is no error.
    if (isLarge)
      madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
  }

  void free(void *memory) const override { std::free(memory); }

  void upload(void *memory, const void *host, size_t bytes) const override {
    std::memmove(memory, host, bytes);
  }

  void download(void *host, const void *memory, size_t bytes) const override {
    std::memmove(host, memory, bytes);
  }

  void fill(void *memory, uint8_t value, size_t bytes) const override {
    std::memset(memory, value, bytes);
  }

  void synchronize(void *stream) const override {}

  double time(void *stream, const std::function<void()> &work) const override {
    auto start = std::chrono::steady_clock::now();
    work();
    auto elapsed = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};
} // namespace

const Device &moe::runtime::getHostDevice() {
  static const HostDevice device;
  return device;
}
