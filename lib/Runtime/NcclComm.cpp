// Makes, drives and ends NCCL's communicators.

#include "NcclComm.h"

#include <algorithm>
#include <bit>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

using namespace moe::runtime;

constexpr std::string_view joining = "joining the ranks";

void moe::runtime::failAsStuck(std::string_view work, double timeout) {
  fail(MoeCommunicationError, work, " timed out after ", timeout,
       " s: a rank is dead or stalled");
}

/// Waits until NCCL's own thread has done the last call on `handle`.
static void settle(nccl::Handle handle, std::string_view work,
                   const Patience &patience, double timeout) {
  nccl::Result state = nccl::InProgress;
  if (!poll(patience, [&] {
        nccl::check(nccl::getLibrary().getState(handle, &state), work);
        return state != nccl::InProgress;
      }))
    failAsStuck(work, timeout);
  nccl::check(state, work);
}

/// For a call that may never return.
template <typename Work>
static auto startDetached(const CudaDevice &device, Work work) {
  std::packaged_task<decltype(work())()> task(
      [&device, work = std::move(work)]() mutable {
        CudaDevice::Scope scope(device);
        return work();
      });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

template <typename T>
static bool endsWithin(const std::future<T> &result, double seconds) {
  return result.wait_for(Seconds(seconds)) == std::future_status::ready;
}

/// A thread that was waiting for a graph goes on when that is destroyed, which
/// may be just before the libraries that it runs in are.
static void awaitAtExit(std::future<void> result) {
  static struct Stragglers {
    ~Stragglers() {
      Patience patience(NcclComm::graceSeconds);
      for (const std::future<void> &each : results)
        endsWithin(each, patience.getSecondsLeft());
    }

    std::mutex mutex;
    std::vector<std::future<void>> results;
  } stragglers;
  std::lock_guard lock(stragglers.mutex);
  stragglers.results.push_back(std::move(result));
}

int NcclComm::countBlocks(const CudaDevice &device) {
  // NCCL rounds the blocks of sends and receives up to a power of two.
  return int(std::bit_floor(
      unsigned(std::clamp(device.getMultiprocessors() / 6, 1, 16))));
}

static nccl::Config getConfig(const CudaDevice &device) {
  // Clusters would need the free multiprocessors to be neighbours.
  return {.blocking = 0,
          .clusterSize = 0,
          .minBlocks = 1,
          .maxBlocks = NcclComm::countBlocks(device)};
}

NcclComm::NcclComm(const NcclPlace &place, double timeout)
    : place(place), device(CudaDevice::get(place.gpu)), timeout(timeout) {}

// By delegating, this has the destructor run if it fails.
NcclComm::NcclComm(const NcclPlace &place, const nccl::UniqueId &id,
                   double timeout)
    : NcclComm(place, timeout) {
  nccl::Config config = getConfig(device);
  nccl::check(
      nccl::getLibrary().join(&handle, place.ranks, id, place.rank, &config),
      joining);
  settle(handle, joining, Patience(timeout), timeout);
}

NcclComm::NcclComm(const NcclPlace &place, nccl::Handle parent, double timeout)
    : NcclComm(place, timeout) {
  // If the parent blocks, so does this call.
  auto child = startDetached(device, [parent, timeout, rank = place.rank,
                                      config = getConfig(device)]() mutable {
    // Left behind on failure, since NCCL may still write to it.
    auto *made = new nccl::Handle();
    nccl::check(
        nccl::getLibrary().split(parent, /*color=*/0, rank, made, &config),
        joining);
    settle(parent, joining, Patience(timeout), timeout);
    return *std::unique_ptr<nccl::Handle>(made);
  });
  // A little later, so that a thread that can give up has let go of the parent.
  if (!endsWithin(child, timeout + 0.1))
    failAsStuck(joining, timeout);
  handle = child.get();
  settle(handle, joining, Patience(timeout), timeout);
}

NcclComm::NcclComm(NcclComm &&other) noexcept
    : place(other.place), device(other.device), timeout(other.timeout),
      handle(std::exchange(other.handle, nullptr)) {}

NcclComm::~NcclComm() { end(Abort, graceSeconds); }

void NcclComm::enqueue(const Messages &messages, void *stream,
                       const Patience &patience) const {
  if (messages.sends.empty() && messages.receives.empty())
    return;
  const nccl::Library &library = nccl::getLibrary();
  nccl::check(library.startGroup(), messages.name);
  try {
    for (const auto &[data, bytes, peer] : messages.sends)
      nccl::check(library.send(data, bytes, nccl::Int8, peer, handle, stream),
                  messages.name);
    for (const auto &[data, bytes, peer] : messages.receives)
      nccl::check(
          library.receive(data, bytes, nccl::Int8, peer, handle, stream),
          messages.name);
  } catch (...) {
    // An open group would swallow the thread's later calls, PyTorch's too.
    library.endGroup();
    throw;
  }
  nccl::check(library.endGroup(), messages.name);
  settle(handle, messages.name, patience, timeout);
}

void NcclComm::check(std::string_view work) const {
  nccl::Result state = nccl::Success;
  nccl::check(nccl::getLibrary().getState(handle, &state), work);
  nccl::check(state, work);
}

void NcclComm::end(Ending ending, double seconds,
                   std::shared_ptr<void> usedByKernels) noexcept {
  if (!handle)
    return;
  try {
    const nccl::Library &library = nccl::getLibrary();
    std::future<void> result = startDetached(
        device, [function = ending == Abort ? library.abort : library.destroy,
                 ended = std::exchange(handle, nullptr),
                 held = std::move(usedByKernels)]() mutable {
          function(ended);
          held.reset();
        });
    if (!endsWithin(result, seconds))
      awaitAtExit(std::move(result));
  } catch (...) {
    // With no thread to be had, leaking it is better than blocking.
  }
}
