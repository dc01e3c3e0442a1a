// Finds the ranks that are on this host, and what they ask of it.

#include "Host.h"

#include "moe/Checkpoint/Files.h"

#include <sched.h>
#include <unistd.h>

using namespace llvm;
using namespace moe;

/// The values of this host's ranks.
template <typename Plain>
static Expected<std::vector<Plain>> shareOnHost(Team &team, Plain value) {
  struct Entry {
    std::array<char, HOST_NAME_MAX + 1> host{};
    Plain value;
  } own{.value = value};
  gethostname(own.host.data(), HOST_NAME_MAX);
  Expected<std::vector<Entry>> entries = team.share(own);
  if (!entries)
    return entries.takeError();
  std::vector<Plain> values;
  for (const Entry &entry : *entries)
    if (entry.host == own.host)
      values.push_back(entry.value);
  return values;
}

Expected<int> moe::chooseThreads(Team &team) {
  cpu_set_t own;
  if (sched_getaffinity(0, sizeof(own), &own) != 0)
    std::memset(&own, 0xFF, sizeof(own));
  Expected<std::vector<cpu_set_t>> masks = shareOnHost(team, own);
  if (!masks)
    return masks.takeError();
  // A launcher may have bound each rank to cores of its own.
  int sharers = count_if(*masks, [&](cpu_set_t other) {
    CPU_AND(&other, &other, &own);
    return CPU_COUNT(&other) > 0;
  });
  return std::max(
      moeGetDefaultThreads() / (getenv("OMP_NUM_THREADS") ? 1 : sharers), 1);
}

Error moe::checkSharedMemory(Team &team, DLDevice device, uint64_t bytes,
                             StringRef advice) {
  // Read before any rank can go on and fill its share.
  MoeDeviceInfo info;
  if (Error error = toError(moeDeviceGetInfo(device, &info)))
    return error;
  std::vector needs = {bytes};
  if (device.device_type == kDLCPU)
    if (Error error = shareOnHost(team, bytes).moveInto(needs))
      return error;
  uint64_t total = 0;
  for (uint64_t need : needs)
    total = SaturatingAdd(total, need);
  if (Error error = checkFits(total, device, info.availableBytes, needs.size()))
    return makeError("{0}{1}", toString(std::move(error)), advice);
  return Error::success();
}
