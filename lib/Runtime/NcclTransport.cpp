// Orders NCCL's groups among a call's kernels, and waits for them by polling.

#include "NcclTransport.h"
#include "CudaTrace.h"

#include <algorithm>
#include <cstring>
#include <optional>

using namespace moe::runtime;

/// The most host memory that an exchange has on the GPU at once.
constexpr size_t exchangeBytes = 8 << 20;
/// How far the host may run ahead, in groups. Without a limit, a dead rank
/// would leave it blocked in a launch once the driver's queue is full.
constexpr size_t mostWatched = 32;

static CudaDevice::Resource createLane(const CudaDevice &device) {
  // So that NCCL's blocks start ahead of a long kernel's waiting ones. The
  // driver takes this for the most urgent priority that it has.
  constexpr int urgent = -100;
  const cuda::Driver &driver = cuda::getDriver();
  cuda::Handle stream;
  driver.createRankedStream(&stream, cuda::StreamNonBlocking, urgent);
  return device.own(stream, driver.destroyStream);
}

namespace {
/// Work that has not been seen to end.
struct Watched {
  std::string name;
  CudaEvent end;
};

/// The messages of one direction of an exchange, handed out in pieces.
class Pieces {
public:
  Pieces(std::span<const MoeMessage> messages, int ranks)
      : left(messages.begin(), messages.end()), ranks(ranks) {}

  /// Takes the next piece for each peer. Both ends cut a message alike, without
  /// knowing of the other's remaining peers.
  std::vector<MoeMessage> takeRound() {
    size_t most = std::max<size_t>(exchangeBytes / 2 / ranks, 1);
    std::vector<MoeMessage> round;
    std::vector<bool> isServed(ranks);
    for (auto &[data, bytes, peer] : left) {
      if (bytes == 0 || isServed[peer])
        continue;
      isServed[peer] = true;
      size_t taken = std::min(bytes, most);
      round.push_back({data, taken, peer});
      data = static_cast<std::byte *>(data) + taken;
      bytes -= taken;
    }
    return round;
  }

private:
  std::vector<MoeMessage> left;
  int ranks;
};

/// Messages side by side in pinned memory, and likewise on the device.
struct Staged {
  Staged(std::span<const MoeMessage> originals, CudaArena &pinned,
         CudaArena &onDevice) {
    for (const MoeMessage &message : originals)
      bytes += message.bytes;
    host = pinned.take(bytes);
    device = onDevice.take(bytes);
    std::byte *next = device;
    for (const MoeMessage &message : originals) {
      messages.push_back({next, message.bytes, message.peer});
      next += message.bytes;
    }
  }

  std::byte *getHostData(size_t message) const {
    return host + (static_cast<std::byte *>(messages[message].data) - device);
  }

  size_t bytes = 0;
  std::byte *host, *device;
  /// On the device.
  std::vector<MoeMessage> messages;
};
} // namespace

struct NcclTransport::Resources {
  explicit Resources(const CudaDevice &device)
      : lanes{createLane(device), createLane(device)},
        hostLane(createLane(device)), fork(device),
        pinned(device, CudaArena::Pinned, 1 << 18),
        onDevice(device, CudaArena::OnDevice, 1 << 18),
        written(device, CudaArena::Pinned, 1 << 16), writeEnd(device) {
    for (size_t i = 0; i < mostWatched; ++i)
      watched.push_back({"", CudaEvent(device)});
  }

  /// Puts the later work of `second` after the earlier work of `first`.
  void order(void *first, void *second) const {
    fork.record(first);
    fork.holdBack(second);
  }

  Watched &getWatched(size_t age) {
    return watched[(firstWatched + age) % mostWatched];
  }

  std::array<CudaDevice::Resource, 2> lanes;
  /// For what the host waits for, which must stay out of any capture.
  CudaDevice::Resource hostLane;
  CudaEvent fork;
  /// By the number of a group in its call.
  std::vector<CudaEvent> joins;
  /// For one `exchange` or `gather` at a time.
  CudaArena pinned, onDevice;
  std::vector<MoeMessage> sends, receives;
  /// For `write`, until the event.
  CudaArena written;
  CudaEvent writeEnd;

  /// A ring, and when its first entry counts as stuck.
  std::vector<Watched> watched;
  size_t firstWatched = 0, numWatched = 0;
  std::optional<Patience> firstPatience;
};

NcclTransport::NcclTransport(NcclComm &&joined)
    : Transport(joined.place.rank, joined.place.ranks,
                {kDLCUDA, joined.place.gpu}, joined.timeout),
      comm(std::move(joined)),
      resources(std::make_shared<Resources>(comm.device)) {}

std::unique_ptr<Transport> NcclTransport::create(NcclComm &&comm) {
  std::unique_ptr<Transport> transport(new NcclTransport(std::move(comm)));
  char ignored = 0;
  std::vector<MoeMessage> messages;
  for (int peer = 0; peer < transport->ranks; ++peer)
    messages.push_back({&ignored, 1, peer});
  try {
    transport->exchange({"connecting the ranks", messages, messages});
  } catch (...) {
    transport->abort();
    throw;
  }
  return transport;
}

NcclTransport::~NcclTransport() {
  if (!resources)
    return;
  Patience patience(timeout);
  try {
    CudaDevice::Scope scope(comm.device);
    drainTo(0, patience);
  } catch (...) {
    abort();
    return;
  }
  double seconds = patience.getSecondsLeft();
  comm.end(NcclComm::Destroy,
           wasCaptured ? std::min(seconds, NcclComm::graceSeconds) : seconds,
           std::move(resources));
}

void NcclTransport::abort() noexcept {
  if (!resources)
    return;
  try {
    // The caller may reuse its memory as soon as its stream has ended, and
    // cannot end a capture that has a stream astray.
    CudaDevice::Scope scope(comm.device);
    for (size_t lane = 0; lane < isForked.size(); ++lane)
      if (isForked[lane])
        resources->order(resources->lanes[lane].get(), callStream);
  } catch (...) {
    // The failure that led here is the one to report.
  }
  comm.end(NcclComm::Abort, NcclComm::graceSeconds, std::move(resources));
}

bool NcclTransport::isCapturing(void *stream) const {
  CudaDevice::Scope scope(comm.device);
  int status;
  cuda::getDriver().getCaptureStatus(stream, &status);
  return status != cuda::NotCapturing;
}

void NcclTransport::dropEnded() {
  Resources &all = *resources;
  for (; all.numWatched; --all.numWatched) {
    if (!all.getWatched(0).end.isReached())
      return comm.check(all.getWatched(0).name);
    all.firstWatched = (all.firstWatched + 1) % mostWatched;
    all.firstPatience.emplace(timeout);
  }
}

void NcclTransport::drainTo(size_t most, const Patience &patience) {
  if (!poll(patience, [&] {
        dropEnded();
        return resources->numWatched <= most;
      }))
    failAsStuck(resources->getWatched(0).name, timeout);
}

void NcclTransport::watch(std::string_view name, void *stream) {
  Resources &all = *resources;
  CudaDevice::Scope scope(comm.device);
  if (isCapturing(stream)) {
    wasCaptured = true;
    return;
  }
  drainTo(mostWatched - 1, Patience(timeout));
  if (all.numWatched == 0)
    all.firstPatience.emplace(timeout);
  else if (all.firstPatience->isExhausted())
    drainTo(all.numWatched - 1, Patience(std::min(timeout, 1.0)));
  Watched &added = all.getWatched(all.numWatched++);
  added.name = name;
  added.end.record(stream);
}

void NcclTransport::finish(std::string_view name, void *stream,
                           const Patience &patience) {
  CudaDevice::Scope scope(comm.device);
  watch(name, stream);
  drainTo(0, patience);
}

void NcclTransport::enqueue(const Messages &messages, void *lane,
                            const Patience &patience) {
  // An error that NCCL already has belongs to earlier work.
  if (!isCapturing(lane))
    dropEnded();
  comm.enqueue(messages, lane, patience);
}

void NcclTransport::exchange(const Messages &messages) {
  Resources &all = *resources;
  const cuda::Driver &driver = cuda::getDriver();
  CudaDevice::Scope scope(comm.device);
  Patience patience(timeout);
  void *lane = all.hostLane.get();
  Pieces unsent(messages.sends, ranks), unreceived(messages.receives, ranks);
  while (true) {
    std::vector sends = unsent.takeRound(), receives = unreceived.takeRound();
    if (sends.empty() && receives.empty())
      return;
    all.pinned.reset();
    all.onDevice.reset();
    Staged out(sends, all.pinned, all.onDevice),
        in(receives, all.pinned, all.onDevice);
    for (size_t i = 0; i < sends.size(); ++i)
      std::memcpy(out.getHostData(i), sends[i].data, sends[i].bytes);
    if (out.bytes)
      driver.enqueueUpload(out.device, out.host, out.bytes, lane);
    enqueue({messages.name, out.messages, in.messages}, lane, patience);
    if (in.bytes)
      driver.enqueueDownload(in.host, in.device, in.bytes, lane);
    finish(messages.name, lane, patience);
    for (size_t i = 0; i < receives.size(); ++i)
      std::memcpy(receives[i].data, in.getHostData(i), receives[i].bytes);
  }
}

// Sends to each rank take one step where a ring would take as many as there are
// ranks, and use the connections that the payload needs anyway.
void NcclTransport::gather(const char *name, std::span<std::byte> table,
                           std::span<const Insert> inserts, void *stream) {
  Resources &all = *resources;
  const cuda::Driver &driver = cuda::getDriver();
  CudaDevice::Scope scope(comm.device);
  Patience patience(timeout);
  void *lane = all.hostLane.get();
  all.pinned.reset();
  all.onDevice.reset();
  std::byte *host = all.pinned.take(table.size()),
            *rows = all.onDevice.take(table.size());
  size_t rowBytes = table.size() / ranks, own = rank * rowBytes;

  std::memcpy(host + own, &table[own], rowBytes);
  driver.enqueueUpload(rows + own, host + own, rowBytes, lane);
  all.order(stream, lane);
  for (const auto &[offset, data, bytes] : inserts)
    if (bytes)
      driver.enqueueCopy(rows + own + offset, const_cast<void *>(data), bytes,
                         lane);
  all.sends.clear();
  all.receives.clear();
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank) {
      all.sends.push_back({rows + own, rowBytes, peer});
      all.receives.push_back({rows + peer * rowBytes, rowBytes, peer});
    }
  }
  enqueue({name, all.sends, all.receives}, lane, patience);
  driver.enqueueDownload(host, rows, table.size(), lane);
  finish(name, lane, patience);
  std::memcpy(table.data(), host, table.size());
}

void NcclTransport::write(void *memory, std::span<const std::byte> bytes,
                          void *stream) {
  Resources &all = *resources;
  CudaDevice::Scope scope(comm.device);
  if (all.writeEnd.isReached())
    all.written.reset();
  std::byte *copy = all.written.take(bytes.size());
  std::ranges::copy(bytes, copy);
  cuda::getDriver().enqueueUpload(memory, copy, bytes.size(), stream);
  all.writeEnd.record(stream);
}

void NcclTransport::setOpenGroups(size_t count) {
  openGroups = count;
  if (count == 0)
    isForked = {};
  // Persistent kernels would otherwise leave NCCL no room, and cooperative ones
  // would not start until it had ended.
  call->multiprocessors =
      std::max(1, comm.device.getMultiprocessors() -
                      (count ? NcclComm::countBlocks(comm.device) : 0));
}

void NcclTransport::start(size_t group, int laneNumber,
                          const Messages &messages, void *stream) {
  Resources &all = *resources;
  CudaDevice::Scope scope(comm.device);
  void *lane = all.lanes.at(laneNumber).get();
  while (all.joins.size() <= group)
    all.joins.emplace_back(comm.device);
  all.order(stream, lane);
  callStream = stream;
  isForked[laneNumber] = true;
  setOpenGroups(openGroups + 1);

  CudaTrace *trace = call->trace;
  size_t mark = trace ? trace->mark(lane) : 0;
  enqueue(messages, lane, Patience(timeout));
  if (trace)
    trace->endMessages({.name = messages.name,
                        .track = 1 + laneNumber,
                        .bytes = countTraffic(messages.sends, rank).bytes},
                       mark, lane);
  watch(messages.name, lane);
  all.joins[group].record(lane);
}

void NcclTransport::wait(size_t group, void *stream) {
  CudaDevice::Scope scope(comm.device);
  resources->joins.at(group).holdBack(stream);
  setOpenGroups(openGroups - 1);
  call->followsMessages = true;
}
