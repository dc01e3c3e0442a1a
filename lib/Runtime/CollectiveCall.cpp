// Serves generated code's collective steps, and keeps the ranks in step when
// one of them fails.

#include "CollectiveCall.h"
#include "Tensors.h"

#include <algorithm>
#include <numeric>

using namespace moe::runtime;

static MoeCommunicator &getCommunicator(const FunctionSpec &function,
                                        const MoeCall &call) {
  if (!call.communicator)
    refuse("function '", function.name,
           "' runs on several ranks, so the call needs a 'communicator'");
  call.communicator->connection.requireUsable();
  return *call.communicator;
}

CollectiveCall::CollectiveCall(const FunctionSpec &function,
                               const MoeCall &call)
    : function(function), spec(function.collectives.value()),
      communicator(getCommunicator(function, call)),
      receiveRows(call.receiveRows), stream(call.stream) {
  communicator.isAwaited.clear();
}

//===----------------------------------------------------------------------===//
// What one rank can check
//===----------------------------------------------------------------------===//

void CollectiveCall::checkRanks(const MoeGrid &grid) const {
  int ranks = communicator.info.ranks;
  int64_t gridRanks = int64_t(grid.expert) * grid.tensor;
  if (gridRanks != 1 && gridRanks != ranks)
    refuse("the module is for ", gridRanks, " ranks, but the communicator has ",
           ranks);
  auto requireMultiple = [&](int64_t spanned) {
    if (ranks % spanned)
      refuse("function '", function.name, "' has a collective that spans ",
             spanned, " ranks, but the communicator has ", ranks);
  };
  for (const LayoutSpec &layout : spec.layouts)
    requireMultiple(layout.shape.ranks * layout.shape.stride);
  for (const SumSpec &sum : spec.sums)
    requireMultiple(sum.ranks);
}

void CollectiveCall::checkDevice(DLDevice device) const {
  DLDevice own = communicator.info.device;
  if (device.device_type != own.device_type ||
      (own.device_type != kDLCPU && device.device_id != own.device_id))
    refuse("the call is on ", describe(device), ", but the communicator is on ",
           describe(own));
}

void CollectiveCall::checkCapturable() const {
  if (spec.isRagged())
    refuse("function '", function.name,
           "' waits for the counts of a ragged exchange, so it cannot be "
           "captured; compile it with --fixed-tokens");
}

//===----------------------------------------------------------------------===//
// What all ranks check alike, after an agreement
//===----------------------------------------------------------------------===//

void CollectiveCall::checkSums() const {
  const Agreement &agreement = communicator.agreement;
  size_t index = spec.layouts.size();
  for (const SumSpec &sum : spec.sums) {
    for (int rank = 0; rank < communicator.info.ranks; ++rank) {
      int64_t first = rank - rank % sum.ranks;
      if (agreement.getRows(rank, index) != agreement.getRows(first, index))
        refuse("ranks that sum a tensor must have the same tokens, but it has ",
               agreement.getRows(rank, index), " rows on rank ", rank, " and ",
               agreement.getRows(first, index), " on rank ", first,
               sum.rows.argument
                   ? concat(", as ",
                            function.arguments[*sum.rows.argument].label,
                            " differs")
                   : "");
    }
    ++index;
  }
}

void CollectiveCall::checkCounts(size_t layout) const {
  const Agreement &agreement = communicator.agreement;
  for (int rank = 0; rank < communicator.info.ranks; ++rank) {
    std::span counts(agreement.getCounts()[rank],
                     spec.layouts[layout].shape.getNumCounts());
    int64_t total = 0;
    int32_t least = 0;
    for (int32_t count : counts) {
      total += count;
      least = std::min(least, count);
    }
    if (least < 0)
      fail(MoeDataFault, "rank ", rank, ": a group's count of ", least,
           " is out of range");
    if (total > agreement.getRows(rank, layout))
      fail(MoeDataFault, "rank ", rank, ": the counts add up to ", total,
           ", but there are only ", agreement.getRows(rank, layout), " rows");
  }
}

void CollectiveCall::checkReceiveBounds(const LayoutShape &shape) const {
  const Agreement &agreement = communicator.agreement;
  std::vector<int64_t> &arrivals = communicator.arrivals;
  arrivals.assign(communicator.info.ranks, 0);
  for (int source = 0; source < communicator.info.ranks; ++source) {
    const int32_t *counts = agreement.getCounts()[source];
    int64_t *arriving = &arrivals[shape.getPeer(source, 0)];
    for (int64_t member = 0; member < shape.ranks; ++member)
      for (int64_t e = 0; e < shape.experts; ++e)
        arriving[member * shape.stride] += *counts++;
  }
  for (int rank = 0; rank < communicator.info.ranks; ++rank) {
    if (arrivals[rank] <= agreement.getReceiveRows(rank))
      continue;
    communicator.neededRows = arrivals[communicator.info.rank];
    fail(MoeReceiveBoundExceeded, arrivals[rank], " rows would reach rank ",
         rank, ", but its 'receiveRows' is ", agreement.getReceiveRows(rank));
  }
}

void CollectiveCall::agree(MoeAbiFault *faults, std::optional<size_t> layout,
                           const int32_t *counts) {
  size_t numCounts = layout ? spec.layouts[*layout].shape.getNumCounts() : 0;
  state = State::Agreed;
  try {
    communicator.agreement.reach({.purpose = Proposal::Call,
                                  .program = &spec,
                                  .receiveRows = receiveRows,
                                  .rows = communicator.rows,
                                  .counts = {counts, numCounts},
                                  .faults = faults,
                                  .stream = stream});
    checkSums();
    if (layout) {
      checkCounts(*layout);
      checkReceiveBounds(spec.layouts[*layout].shape);
    }
  } catch (const MoeError &) {
    state = State::Ended;
    throw;
  }
  if (!spec.isRagged() && communicator.info.device.device_type == kDLCUDA)
    communicator.agreedCalls.insert(getKey());
}

uint64_t CollectiveCall::getKey() const {
  uint64_t key = spec.fingerprint;
  if (!spec.isStatic())
    for (int64_t rows : communicator.rows)
      key = key * 0x9e3779b97f4a7c15 + rows;
  return key;
}

/// Decode on a GPU must not wait for the host.
bool CollectiveCall::isSettled() const {
  return spec.isStatic() && communicator.agreedCalls.contains(getKey());
}

int64_t CollectiveCall::findReceiveRows() {
  Agreement &agreement = communicator.agreement;
  agreement.reach({.purpose = Proposal::ReceiveRows,
                   .program = &spec,
                   .rows = communicator.rows});
  int64_t most = 0;
  for (size_t i = 0; i < spec.layouts.size(); ++i) {
    const LayoutSpec &layout = spec.layouts[i];
    int64_t rows = 0;
    for (int64_t member = 0; member < layout.shape.ranks; ++member) {
      int64_t peer = layout.shape.getPeer(communicator.info.rank, member);
      rows += agreement.getRows(peer, i) / layout.choices;
    }
    most = std::max(most, rows);
  }
  return most;
}

//===----------------------------------------------------------------------===//
// The steps of generated code
//===----------------------------------------------------------------------===//

void CollectiveCall::chooseState() {
  if (getTransport().isCapturing(stream))
    state = State::Capturing;
  else if (isSettled())
    state = State::Agreed;
}

void CollectiveCall::prepareCapture() {
  stream = nullptr; // The call's own is not to be used.
  checkCapturable();
  if (!isSettled())
    agree(nullptr);
  state = State::Capturing;
}

void CollectiveCall::shareCounts(const ActiveCall &call, size_t index,
                                 const int32_t *counts, int32_t *received) {
  const LayoutShape &shape = spec.layouts.at(index).shape;
  agree(call.faults, index, counts);
  Layout &layout = communicator.layouts[index];
  layout.assign(shape, call.rank, communicator.agreement.getCounts());
  if (received)
    communicator.connection.use([&](Transport &transport) {
      transport.write(received, std::as_bytes(layout.getReceived()), stream);
    });
}

const MoeAbiSpan *CollectiveCall::listSpans(size_t index, int64_t chunk,
                                            int64_t group, int64_t side) {
  const LayoutShape &shape = spec.layouts.at(index).shape;
  Layout &layout = communicator.layouts[index];
  if (shape.fixedRows)
    layout.assignFixed(shape, communicator.info.rank);
  return layout.listSpans(chunk, group, MoeAbiSide(side));
}

void CollectiveCall::startGroup(const ActiveCall &call, const char *name,
                                int lane) {
  if (state == State::Starting)
    agree(call.faults);
  groupName = name;
  groupLane = lane;
  communicator.sends.clear();
  communicator.receives.clear();
}

void CollectiveCall::endGroup() {
  size_t group = getNumGroups();
  communicator.isAwaited.push_back(false);
  communicator.connection.use([&](Transport &transport) {
    transport.start(group, groupLane,
                    {groupName, communicator.sends, communicator.receives},
                    stream);
  });
  MoeTraffic sent = countTraffic(communicator.sends, communicator.info.rank);
  communicator.info.payload.bytes += sent.bytes;
  communicator.info.payload.messages += sent.messages;
}

void CollectiveCall::wait(size_t group) {
  communicator.isAwaited.at(group) = true;
  communicator.connection.use(
      [&](Transport &transport) { transport.wait(group, stream); });
}

/// Runs a step for generated code, which exceptions must not reach.
template <typename Step>
static void serve(MoeAbiCall *base, const Step &step) {
  auto &call = *static_cast<ActiveCall *>(base);
  call.attempt([&] { step(*call.collectives, call); });
}

/// The same, for a step in which the host may wait for other ranks.
template <typename Step>
static void serveWaiting(MoeAbiCall *base, const Step &step) {
  serve(base, [&](CollectiveCall &self, ActiveCall &call) {
    step(self, call);
    if (call.resume)
      call.resume(call);
  });
}

void CollectiveCall::bind(ActiveCall &call) {
  stream = call.stream;
  chooseState();
  if (state == State::Capturing) {
    checkCapturable();
    if (!communicator.agreedCalls.contains(getKey()))
      refuse(
          "ranks cannot agree on a call during a capture, so call function '",
          function.name, "' once", spec.isStatic() ? "" : " with these sizes",
          " before capturing it");
  }
  if (communicator.layouts.size() < spec.layouts.size())
    communicator.layouts.resize(spec.layouts.size());

  call.rank = communicator.info.rank;
  call.shareCounts = [](MoeAbiCall *base, int64_t layout, const int32_t *counts,
                        int32_t *received) {
    serveWaiting(base, [&](CollectiveCall &self, ActiveCall &call) {
      self.shareCounts(call, layout, counts, received);
    });
  };
  call.listSpans = [](MoeAbiCall *base, int64_t layout, int64_t chunk,
                      int64_t group, int64_t side) {
    static constexpr MoeAbiSpan none{};
    const MoeAbiSpan *spans = &none;
    serve(base, [&](CollectiveCall &self, ActiveCall &) {
      spans = self.listSpans(layout, chunk, group, side);
    });
    return spans;
  };
  call.groupStart = [](MoeAbiCall *base, const char *name, int64_t lane) {
    serveWaiting(base, [&](CollectiveCall &self, ActiveCall &call) {
      self.startGroup(call, name, int(lane));
    });
  };
  call.send = [](MoeAbiCall *base, const void *data, int64_t bytes,
                 int64_t peer) {
    serve(base, [&](CollectiveCall &self, ActiveCall &) {
      self.communicator.sends.push_back(
          {const_cast<void *>(data), size_t(bytes), int(peer)});
    });
  };
  call.receive = [](MoeAbiCall *base, void *data, int64_t bytes, int64_t peer) {
    serve(base, [&](CollectiveCall &self, ActiveCall &) {
      self.communicator.receives.push_back({data, size_t(bytes), int(peer)});
    });
  };
  call.groupEnd = [](MoeAbiCall *base) {
    serveWaiting(base,
                 [](CollectiveCall &self, ActiveCall &) { self.endGroup(); });
  };
  call.wait = [](MoeAbiCall *base, int64_t group) {
    serveWaiting(base,
                 [&](CollectiveCall &self, ActiveCall &) { self.wait(group); });
  };
}

void CollectiveCall::finish(ActiveCall &call) {
  if (state == State::Starting)
    call.attempt([&] { agree(call.faults); });
  if (!call.failed) {
    // One more agreement would slow every call, for the sake of a rare fault.
    if (communicator.info.device.device_type == kDLCPU) {
      Faults faults;
      std::copy_n(call.faults, faults.size(), faults.begin());
      communicator.agreement.defer(faults);
    }
  } else if (state == State::Starting || state == State::Agreed ||
             !communicator.connection.isUsable()) {
    return; // `giveUp` comes next.
  }
  // All ranks started these before an agreement failed, so they will end.
  for (size_t group = 0; group < getNumGroups(); ++group)
    if (!communicator.isAwaited[group])
      wait(group);
  state = State::Ended;
}

void CollectiveCall::giveUp(Proposal::Purpose purpose) {
  if (state == State::Starting && purpose == Proposal::Call)
    chooseState();
  if (state == State::Starting)
    communicator.forwardError(purpose, stream);
  if (state == State::Agreed)
    communicator.connection.abandon();
  throw;
}

void ActiveCall::run(MoeAbiRun *entry) {
  if (collectives)
    collectives->bind(*this);
  entry(this);
  if (collectives)
    collectives->finish(*this);
  if (failure)
    std::rethrow_exception(failure);
}

Transport *ActiveCall::getTransport() const {
  return collectives ? &collectives->getTransport() : nullptr;
}
