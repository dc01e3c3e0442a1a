// Joins ranks, keeps their jobs and errors, and finds deadlocks between two.

#include "Nccl/Communicator.h"

#include <csignal>
#include <cstring>
#include <ranges>
#include <utility>

namespace moe::emulator::nccl {

bool Totals::exceed(const Totals &other) const {
  for (int channel = 0; channel < NumChannels; ++channel)
    if (sends[channel] > other.receives[channel] ||
        receives[channel] > other.sends[channel])
      return true;
  return false;
}

/// Never destroyed: programs call NCCL from their static destructors.
static HandleTable<Communicator::Pointer> &getCommunicators() {
  static auto *table = new HandleTable<Communicator::Pointer>("communicator");
  return *table;
}

/// Threads must not run kernels while the process destroys its statics.
static bool isExiting = false;

Communicator::Communicator(Device &device, uint64_t id, int rank, int ranks,
                           bool isBlocking)
    : device(device), id(id), rank(rank), ranks(ranks), isBlocking(isBlocking),
      peers(ranks), mesh(id, rank, ranks) {}

Communicator::Pointer Communicator::create(Device &device, uint64_t id,
                                           int rank, int ranks,
                                           bool isBlocking) {
  static const pid_t owner = [] {
    std::atexit([] {
      if (getpid() != owner)
        return;
      std::lock_guard lock(Driver::mutex);
      isExiting = true;
    });
    return getpid();
  }();
  auto self =
      std::make_shared<Communicator>(device, id, rank, ranks, isBlocking);
  self->handle = getCommunicators().add(self);
  ++device.retainCount;
  ++device.communicators;
  const char *host = std::getenv("NCCL_HOSTID");
  self->broadcast({.kind = Header::Hello,
                   .identity = {std::hash<std::string>()(host ? host : ""),
                                device.gpu, getpid()}});
  self->start([raw = self.get()] { return raw->meetPeers(); });
  std::thread(&Communicator::serveMesh, self).detach();
  return self;
}

Communicator::Pointer Communicator::find(void *handle) {
  return getCommunicators().get(handle);
}

void Communicator::serveMesh() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::unique_lock lock(Driver::mutex);
  while (keepsServing && !isExiting) {
    Failure failure = attempt(device.driver, concat("NCCL rank ", rank), [&] {
      mesh.pump(
          [&](int peer, Bytes bytes) { receive(peer, std::move(bytes)); });
    });
    setError(failure);
    advanceAll();
    std::vector<pollfd> descriptors = mesh.getDescriptors();
    int timeout = mesh.getTimeout();
    lock.unlock();
    ::poll(descriptors.data(), descriptors.size(), timeout);
    lock.lock();
  }
  mesh.close();
  isServing = false;
  device.driver.wakeWaiters();
}

void Communicator::hangUp() {
  keepsServing = false;
  mesh.wake();
}

void Communicator::send(int peer, const Header &header,
                        std::span<const std::byte> body) {
  auto head = std::as_bytes(std::span(&header, 1));
  if (peer != rank)
    return mesh.send(peer, head, body);
  Bytes message(head.begin(), head.end());
  message.insert(message.end(), body.begin(), body.end());
  receive(rank, std::move(message));
}

void Communicator::broadcast(const Header &header) {
  for (int peer = 0; peer < ranks; ++peer)
    send(peer, header);
}

void Communicator::receive(int from, Bytes message) {
  Header header;
  std::memcpy(&header, message.data(), sizeof(header));
  message.erase(message.begin(), message.begin() + sizeof(header));
  Peer &peer = peers[from];
  switch (header.kind) {
  case Header::Hello:
    peer.identity = header.identity;
    break;
  case Header::Ready:
    peer.isReady = true;
    break;
  case Header::Begun:
    peer.theirs[header.stage] = header.totals;
    break;
  case Header::Data:
    peer.inboxes[header.envelope.channel].emplace_back(header.envelope,
                                                       std::move(message));
    break;
  case Header::Split:
    peer.choices.push_back(header.choice);
    break;
  case Header::Finalized:
    peer.hasFinalized = true;
    break;
  case Header::Broken:
    if (error.result != Result::Success)
      break;
    setError(
        {Result::InvalidUsage, concat("NCCL rank ", rank, " stops, since rank ",
                                      from, " has found a fault")});
    device.stop(Fault(Status::LaunchFailed, error.message));
    break;
  }
}

/// A second round lets no rank go on while another still listens for this id.
bool Communicator::meetPeers() {
  for (int peer = 0; peer < ranks; ++peer)
    if (hasGone(peer) && !peers[peer].isReady)
      throw Failure{Result::RemoteError,
                    concat("rank ", peer, " left before all had joined")};
  if (!peers[rank].isReady &&
      std::ranges::all_of(peers, [](Peer &peer) { return !!peer.identity; }))
    broadcast({Header::Ready});
  if (!std::ranges::all_of(peers, &Peer::isReady))
    return false;
  std::map<std::pair<uint64_t, unsigned>, int> owners;
  for (int peer = 0; peer < ranks; ++peer) {
    Identity identity = peers[peer].identity.value_or(Identity());
    auto [owner, isNew] =
        owners.try_emplace({identity.host, identity.gpu}, peer);
    if (!isNew)
      throw Failure{Result::InvalidUsage,
                    concat("Duplicate GPU: ranks ", owner->second, " and ",
                           peer, " are both on GPU ", identity.gpu)};
  }
  return hasMetPeers = true;
}

bool Communicator::advanceJob() {
  if (!job)
    return true;
  // The job may be dropped while it runs.
  std::function<bool()> running = std::exchange(job, nullptr);
  bool hasEnded = true;
  setError(attempt(device.driver, concat("NCCL rank ", rank),
                   [&] { hasEnded = running(); }));
  if (!hasEnded && error.result == Result::Success)
    job = std::move(running);
  else
    device.driver.wakeWaiters();
  return !job;
}

void Communicator::advanceAll() {
  std::vector<Pointer> all;
  for (auto &[handle, communicator] : getCommunicators())
    all.push_back(communicator);
  for (const Pointer &communicator : all)
    communicator->device.advance();
  // A split waits for the job of its child, which comes later.
  for (const Pointer &communicator : std::views::reverse(all))
    communicator->advanceJob();
}

void Communicator::start(std::function<bool()> next) { job = std::move(next); }

void Communicator::waitForJob() {
  advanceAll();
  ++waitingThreads;
  device.driver.waitUntil([&] { return advanceJob(); });
  --waitingThreads;
}

Result Communicator::settle() {
  if (isBlocking) {
    waitForJob();
    return announce(error);
  }
  pollsLeft = device.settings.completion == Completion::Early ? 1 : 2;
  advanceAll();
  return Result::InProgress;
}

Result Communicator::poll() {
  if (!device.driver.waitBriefly([&] { return advanceJob(); }))
    return Result::InProgress;
  if (error.result == Result::Success && pollsLeft && --pollsLeft)
    return Result::InProgress;
  releaseStreams();
  return announce(error);
}

void Communicator::checkReady() const {
  if (error.result != Result::Success)
    throw Failure(error);
  if (job || pollsLeft)
    fail(invalidArgument,
         "the communicator's last call may still be in progress; poll "
         "ncclCommGetAsyncError to success");
}

void Communicator::reserve(Stream &stream) {
  ++stream.unpolledGroups;
  reserved.push_back(&stream);
}

void Communicator::releaseStreams() {
  for (Stream *stream : std::exchange(reserved, {}))
    --stream->unpolledGroups;
}

void Communicator::begin(int peer, Stage stage, const Totals &totals) {
  if (std::exchange(peers[peer].ours[stage], totals) != totals)
    send(peer, {.kind = Header::Begun, .stage = stage, .totals = totals});
}

/// What a rank with totals `ahead` waits to do with the other.
static std::string describeWait(int rank, const Totals &ahead, int peer,
                                const Totals &behind) {
  if (ahead.sends[Collective] > behind.receives[Collective])
    return concat("rank ", rank, " waits in a collective");
  bool sends = ahead.sends[PointToPoint] > behind.receives[PointToPoint];
  return concat("rank ", rank, " waits to ", sends ? "send to" : "receive from",
                " rank ", peer);
}

bool Communicator::hasMet(int peer, Stage stage) {
  const Totals &ours = peers[peer].ours[stage],
               &theirs = peers[peer].theirs[stage];
  if (!ours.exceed(theirs))
    return true;
  // Neither begins more until the other has.
  if (theirs.exceed(ours))
    breakContract(concat("deadlock: ", describeWait(rank, ours, peer, theirs),
                         ", while ", describeWait(peer, theirs, rank, ours)));
  waitFor(peer);
  return false;
}

void Communicator::waitFor(int peer) {
  // Within a host nothing notices, as over NVLink.
  if (hasGone(peer) && peers[peer].identity.value_or(Identity()).host !=
                           peers[rank].identity.value_or(Identity()).host)
    setError({Result::RemoteError,
              concat("rank ", peer, " has closed its connection")});
}

void Communicator::setError(const Failure &failure) {
  if (failure.result == Result::Success || error.result != Result::Success)
    return;
  error = failure;
  job = nullptr;
  if (!hasMetPeers)
    hangUp();
  device.driver.wakeWaiters();
}

void Communicator::breakContract(const std::string &cause) {
  setError({Result::InvalidUsage, cause});
  broadcast({Header::Broken});
  fail(Status::LaunchFailed, "NCCL ", cause);
}

void Communicator::close() {
  Pointer self = shared_from_this();
  isClosing = true;
  setError({Result::InternalError, "the communicator has been aborted"});
  releaseStreams();
  getCommunicators().remove(handle);
  hangUp();
  device.advance();
  device.driver.waitUntil([&] { return !isServing && isIdle(); });
  --device.communicators;
  device.release();
}

} // namespace moe::emulator::nccl
