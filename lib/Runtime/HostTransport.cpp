// Queues transfers, and decides which thread drives the wire.

#include "HostTransport.h"
#include "Error.h"

#include <cstring>

using namespace moe::runtime;
using namespace std::chrono_literals;

/// How long the helper sleeps. Sockets buffer more than arrives meanwhile.
constexpr auto pollInterval = 500us;

static std::string describeRanks(const std::set<int> &ranks) {
  constexpr size_t mostShown = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  size_t shown = 0;
  for (int rank : ranks) {
    if (shown == mostShown)
      return concat(text, " and ", ranks.size() - shown, " more");
    text += concat(shown++ ? ", " : "", rank);
  }
  return text;
}

HostTransport::HostTransport(std::unique_ptr<Wire> wire, double timeout)
    : Transport(wire->rank, wire->ranks, {kDLCPU, 0}, timeout),
      wire(std::move(wire)) {}

HostTransport::~HostTransport() {
  if (!helper.joinable())
    return;
  Lock lock(mutex);
  isStopping = true;
  lock.unlock();
  handedOver.notify_one();
  helper.join();
}

/// A blocking wire takes all transfers in the order in which they came. That is
/// the same on all ranks, so it cannot deadlock.
int HostTransport::getQueue(const Transfer &transfer) const {
  return wire->progress == Wire::Blocking ? 0 : transfer.channel;
}

bool HostTransport::hasWork() const {
  return !failure && !isStopping &&
         std::ranges::any_of(queues, std::identity());
}

void HostTransport::enqueue(Transfer &transfer, Channel channel,
                            const Messages &messages) {
  auto split = [&](std::span<const MoeMessage> all,
                   std::vector<MoeMessage> &own,
                   std::vector<MoeMessage> &others) {
    own.clear();
    others.clear();
    for (const MoeMessage &message : all)
      (message.peer == rank ? own : others).push_back(message);
  };
  split(messages.sends, transfer.ownSends, transfer.sends);
  split(messages.receives, transfer.ownReceives, transfer.receives);
  transfer.name = messages.name;
  transfer.channel = channel;
  transfer.hasBegun = transfer.hasEnded = false;
  transfer.next = nullptr;
  Transfer **last = &queues[getQueue(transfer)];
  while (*last)
    last = &(*last)->next;
  *last = &transfer;
}

void HostTransport::failIn(const Transfer &transfer,
                           const std::string &cause) const {
  std::set<int> peers;
  if (transfer.hasBegun)
    peers = wire->listOutstanding(getQueue(transfer));
  fail(MoeCommunicationError, "rank ", rank, ": ", transfer.name, " failed",
       peers.empty() ? "" : " while waiting for " + describeRanks(peers), ": ",
       cause);
}

Wire::Outcome HostTransport::advance(Transfer &transfer, double seconds) {
  Wire::Outcome outcome = Wire::Ended;
  try {
    if (!transfer.hasBegun) {
      transfer.hasBegun = true;
      transfer.start = Clock::now();
      if (transfer.usesWire())
        wire->begin(getQueue(transfer),
                    {transfer.name, transfer.sends, transfer.receives});
      for (size_t i = 0; i < transfer.ownSends.size(); ++i)
        std::memmove(transfer.ownReceives.at(i).data, transfer.ownSends[i].data,
                     transfer.ownSends[i].bytes);
    }
    if (transfer.usesWire())
      outcome = wire->poll(getQueue(transfer), seconds);
  } catch (const MoeError &error) {
    failIn(transfer, error.message);
  }
  transfer.end = Clock::now();
  return outcome;
}

/// Polls each queue, and says whether that has moved anything.
bool HostTransport::drive(Lock &lock, double seconds) {
  bool hasMoved = false;
  isDriving = true;
  try {
    for (Transfer *&first : queues) {
      while (Transfer *transfer = first) {
        lock.unlock();
        Wire::Outcome outcome = advance(*transfer, seconds);
        lock.lock();
        hasMoved |= outcome != Wire::Idle;
        if (outcome != Wire::Ended)
          break;
        transfer->hasEnded = true;
        first = transfer->next;
        // The next might hold up a thread that waits only for this one.
        if (wire->progress == Wire::Blocking)
          break;
      }
    }
  } catch (...) {
    lock.lock();
    failure = std::current_exception();
  }
  isDriving = false;
  driven.notify_one();
  return hasMoved;
}

void HostTransport::await(Lock &lock, const Transfer &transfer) {
  Patience patience(timeout);
  isWaiting = true;
  for (;;) {
    driven.wait(lock, [&] { return !isDriving || transfer.hasEnded; });
    if (failure)
      std::rethrow_exception(failure);
    if (transfer.hasEnded)
      break;
    double seconds = patience.getSecondsLeft();
    if (seconds <= 0)
      failIn(*queues[getQueue(transfer)],
             concat("the timeout of ", timeout, " s has passed"));
    if (!drive(lock, seconds) && !failure)
      patience.pause();
  }
  isWaiting = false;
  handOver();
}

/// Leaves what has not ended to the helper.
void HostTransport::handOver() {
  if (!hasWork() || wire->progress == Wire::OnCallersThread)
    return;
  if (!helper.joinable())
    helper = std::thread([this] { serve(); });
  handedOver.notify_one();
}

void HostTransport::serve() {
  Lock lock(mutex);
  auto isNeeded = [&] { return hasWork() && !isWaiting && !isDriving; };
  while (!isStopping) {
    handedOver.wait(lock, [&] { return isStopping || isNeeded(); });
    if (wire->progress != Wire::Blocking) {
      lock.unlock();
      std::this_thread::sleep_for(pollInterval);
      lock.lock();
    }
    for (bool hasMoved = true; hasMoved && isNeeded();)
      hasMoved = drive(lock, timeout);
  }
}

void HostTransport::exchange(const Messages &messages) {
  Lock lock(mutex);
  enqueue(immediate, HostChannel, messages);
  await(lock, immediate);
}

void HostTransport::gather(const char *name, std::span<std::byte> table,
                           std::span<const Insert> inserts, void *) {
  size_t bytes = table.size() / ranks;
  std::byte *own = &table[rank * bytes];
  for (const Insert &insert : inserts)
    std::memcpy(own + insert.offset, insert.data, insert.bytes);
  gatherSends.clear();
  gatherReceives.clear();
  // Each rank starts at its neighbour, so that none is everybody's first.
  for (int step = 1; step < ranks; ++step) {
    int peer = (rank + step) % ranks;
    gatherSends.push_back({own, bytes, peer});
    gatherReceives.push_back({&table[peer * bytes], bytes, peer});
  }
  Lock lock(mutex);
  enqueue(immediate, AgreementChannel, {name, gatherSends, gatherReceives});
  await(lock, immediate);
}

void HostTransport::write(void *memory, std::span<const std::byte> bytes,
                          void *) {
  std::memcpy(memory, bytes.data(), bytes.size());
}

void HostTransport::start(size_t group, int lane, const Messages &messages,
                          void *) {
  Lock lock(mutex);
  if (failure)
    std::rethrow_exception(failure);
  if (group == groups.size())
    groups.emplace_back();
  enqueue(groups[group], lane ? SecondLane : FirstLane, messages);
  if (wire->progress != Wire::Blocking && !isDriving)
    drive(lock, timeout);
  handOver();
}

void HostTransport::wait(size_t group, void *) {
  Lock lock(mutex);
  await(lock, groups[group]);
}

void HostTransport::abort() noexcept {
  Lock lock(mutex);
  isStopping = true;
  driven.wait(lock, [&] { return !isDriving; });
  queues = {};
  wire->cancel();
}
