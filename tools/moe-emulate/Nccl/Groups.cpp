// NCCL's calls that communicate, and the groups that put them on streams.

#include "Nccl/Groups.h"

#include "Nccl/Exchange.h"

#include <utility>

namespace moe::emulator::nccl {

namespace {
/// What a group does on one communicator.
struct Batch {
  Communicator::Pointer communicator;
  std::vector<void *> streams;
  std::vector<Transfer> transfers;
  std::vector<std::string> trace;
};

struct Group {
  unsigned depth = 0;
  /// One bad call fails the whole group.
  Failure error;
  std::vector<Batch> batches;
  std::vector<Communicator::Pointer> started;
};
} // namespace

static Group &getGroup() {
  thread_local auto *group = new Group;
  return *group;
}

Result settleWithGroup(const Communicator::Pointer &communicator) {
  if (!getGroup().depth)
    return communicator->settle();
  getGroup().started.push_back(communicator);
  return Result::Success;
}

/// The work follows all of the streams, and they all follow it.
static void enqueue(Device &device, const std::vector<void *> &streams,
                    const Work &work) {
  Stream &first = device.findStream(streams.front());
  for (void *other : streams)
    device.enqueueWait(first, device.mark(device.findStream(other)));
  device.enqueue(first, work);
  for (void *other : streams)
    device.enqueueWait(device.findStream(other), device.mark(first));
}

static bool isCaptured(const Batch &batch) {
  Device &device = batch.communicator->device;
  const auto &capture = device.findStream(batch.streams.front()).branch.capture;
  for (void *stream : batch.streams)
    if (device.findStream(stream).branch.capture != capture)
      fail(invalidUsage, "the group's streams are not all in one capture");
  return capture != nullptr;
}

/// Two ranks connect at their first message in each direction, and the group
/// reaches its streams only after that.
static void launch(Batch &batch) {
  Communicator &communicator = *batch.communicator;
  communicator.device.checkHealth();
  bool captures = isCaptured(batch);
  std::map<int, Totals> connections;
  for (Transfer &transfer : batch.transfers) {
    Peer &peer = communicator.peers[transfer.peer];
    if (captures)
      transfer.envelope.capture = ++transfer.selectFrom(peer.captured);
    if (transfer.peer == communicator.rank ||
        transfer.selectFrom(peer.ours[Connecting]))
      continue;
    if (captures)
      fail(invalidUsage, "a capture holds the first ",
           transfer.isSend ? "send to" : "receive from", " rank ",
           transfer.peer, "; peers must have connected before it");
    connections.try_emplace(transfer.peer, peer.ours[Connecting]);
    transfer.selectFrom(connections[transfer.peer]) = 1;
  }
  Work work = makeExchange(batch.communicator, batch.transfers);
  work.trace = batch.trace;
  for (const auto &[peer, totals] : connections)
    communicator.begin(peer, Connecting, totals);
  if (!communicator.isBlocking)
    for (void *stream : batch.streams)
      communicator.reserve(communicator.device.findStream(stream));
  communicator.start(
      [&communicator, connections, work, streams = batch.streams] {
        bool isConnected = true;
        try {
          for (const auto &[peer, totals] : connections)
            isConnected &= communicator.hasMet(peer, Connecting);
        } catch (const Fault &fault) {
          communicator.device.stop(fault);
          return true;
        }
        if (isConnected)
          enqueue(communicator.device, streams, work);
        return isConnected;
      });
}

static Result endGroup(Driver &driver) {
  Group group = std::exchange(getGroup(), {});
  if (group.error.result != Result::Success)
    return announce(group.error);
  for (Batch &batch : group.batches) {
    Communicator &communicator = *batch.communicator;
    communicator.setError(
        attempt(driver, concat("NCCL rank ", communicator.rank), [&] {
          communicator.checkReady();
          launch(batch);
        }));
    group.started.push_back(batch.communicator);
  }
  Result result = Result::Success;
  for (const Communicator::Pointer &communicator : group.started)
    if (Result own = communicator->settle(); own != Result::Success)
      result = own;
  return result;
}

MOE_NCCL_CALL ncclGroupStart() {
  ++getGroup().depth;
  return Result::Success;
}

MOE_NCCL_CALL ncclGroupEnd() {
  return serve([](Driver &driver) {
    if (!getGroup().depth)
      fail(invalidUsage, "no group has been started");
    return --getGroup().depth ? Result::Success : endGroup(driver);
  });
}

static void addToGroup(const Batch &call, void *stream) {
  Communicator &communicator = *call.communicator;
  communicator.device.getStream(stream);
  for (const Transfer &transfer : call.transfers) {
    if (transfer.peer < 0 || transfer.peer >= communicator.ranks)
      fail(invalidArgument, "there is no rank ", transfer.peer, " of ",
           communicator.ranks);
    if (uint64_t size = transfer.getBytes())
      communicator.device.locate(transfer.address, size);
  }
  if (call.transfers.empty())
    return;
  std::vector<Batch> &batches = getGroup().batches;
  if (!batches.empty() &&
      batches.front().communicator->isBlocking != communicator.isBlocking)
    fail(invalidArgument, "a group cannot mix blocking and non-blocking "
                          "communicators");
  auto batch =
      std::ranges::find(batches, call.communicator, &Batch::communicator);
  if (batch == batches.end())
    batch = batches.insert(batch, {call.communicator});
  if (!std::ranges::count(batch->streams, stream))
    batch->streams.push_back(stream);
  std::ranges::copy(call.transfers, std::back_inserter(batch->transfers));
  std::ranges::copy(call.trace, std::back_inserter(batch->trace));
}

/// Serves a call that `describe` turns into transfers. Outside a group, it is a
/// group of its own.
static Result communicate(void *handle, void *stream,
                          const std::function<void(Batch &)> &describe,
                          const char *caller = __builtin_FUNCTION()) {
  auto body = [&](Driver &driver) {
    Batch call;
    Failure failure = attempt(driver, caller, [&] {
      call.communicator = Communicator::find(handle);
      call.communicator->checkReady();
      if (call.communicator->isFinalized)
        fail(invalidUsage, "the communicator has been finalized");
      describe(call);
      addToGroup(call, stream);
    });
    if (failure.result != Result::Success) {
      getGroup().error = failure;
      // NCCL's guide spares an invalid argument, but its code does so only if
      // the communicator is blocking.
      if (call.communicator && (failure.result != Result::InvalidArgument ||
                                !call.communicator->isBlocking))
        call.communicator->setError(failure);
    }
    return getGroup().depth ? announce(failure) : endGroup(driver);
  };
  return serve(body, caller);
}

static Result transfer(const Transfer &transfer, void *handle, void *stream,
                       const char *caller = __builtin_FUNCTION()) {
  auto describe = [&](Batch &call) {
    call.transfers = {transfer};
    call.trace = {concat(transfer.isSend ? "send " : "receive ",
                         transfer.getBytes(), " rank=", call.communicator->rank,
                         " peer=", transfer.peer)};
  };
  return communicate(handle, stream, describe, caller);
}

MOE_NCCL_CALL ncclSend(uint64_t buffer, size_t count, int type, int peer,
                       void *handle, void *stream) {
  return transfer({true, peer, buffer, {PointToPoint, type, count}}, handle,
                  stream);
}

MOE_NCCL_CALL ncclRecv(uint64_t buffer, size_t count, int type, int peer,
                       void *handle, void *stream) {
  return transfer({false, peer, buffer, {PointToPoint, type, count}}, handle,
                  stream);
}

MOE_NCCL_CALL ncclAllGather(uint64_t from, uint64_t to, size_t count, int type,
                            void *handle, void *stream) {
  return communicate(handle, stream, [&](Batch &call) {
    uint64_t size = countBytes(count, type);
    Envelope envelope{Collective, type, count};
    for (int peer = 0; size && peer < call.communicator->ranks; ++peer) {
      call.transfers.push_back({true, peer, from, envelope});
      call.transfers.push_back({false, peer, to + peer * size, envelope});
    }
    call.trace = {
        concat("all-gather ", size, " rank=", call.communicator->rank)};
  });
}

} // namespace moe::emulator::nccl
