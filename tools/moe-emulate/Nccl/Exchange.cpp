// Runs a group on its stream. A send ends only once its receive has begun,
// which is all that NCCL promises.

#include "Nccl/Exchange.h"

namespace moe::emulator::nccl {

/// By ncclDataType_t.
static constexpr std::pair<const char *, unsigned> types[] = {
    {"int8", 1},    {"uint8", 1},    {"int32", 4},      {"uint32", 4},
    {"int64", 8},   {"uint64", 8},   {"float16", 2},    {"float32", 4},
    {"float64", 8}, {"bfloat16", 2}, {"float8e4m3", 1}, {"float8e5m2", 1}};

uint64_t countBytes(uint64_t count, int type) {
  if (size_t(type) >= std::size(types))
    fail(invalidArgument, "there is no data type ", type);
  if (count >> 48)
    fail(invalidArgument, "the count ", count, " is too large");
  return count * types[type].second;
}

static std::string describe(const Envelope &envelope) {
  return concat(envelope.count, " x ", types[envelope.type].first,
                envelope.capture
                    ? concat(" as captured message ", envelope.capture)
                    : "");
}

namespace {
class Exchange {
public:
  Exchange(Communicator::Pointer communicator, std::vector<Transfer> transfers)
      : communicator(std::move(communicator)), transfers(std::move(transfers)) {
  }

  bool operator()(Effects &, RunningKernels &) {
    if (communicator->isClosed()) {
      for (const Transfer &transfer : transfers)
        if (std::span bytes = locate(transfer); !transfer.isSend)
          fillWithPoison(bytes.data(), bytes.size());
      return true;
    }
    if (communicator->getError().result != Result::Success)
      return false;
    if (totals.empty())
      begin();
    std::erase_if(transfers, [&](const Transfer &transfer) {
      return transfer.isSend || receive(transfer);
    });
    bool hasEnded = transfers.empty();
    for (const auto &[peer, begun] : totals)
      hasEnded &=
          communicator->hasMet(peer, Moving) && communicator->isFlushed(peer);
    return hasEnded;
  }

private:
  std::span<std::byte> locate(const Transfer &transfer) const {
    uint64_t size = transfer.getBytes();
    return {size ? communicator->device.locate(transfer.address, size)
                 : nullptr,
            size};
  }

  void begin() {
    for (const Transfer &transfer : transfers) {
      int peer = transfer.peer;
      totals.try_emplace(peer, communicator->peers[peer].ours[Moving]);
      ++transfer.selectFrom(totals[peer]);
      if (transfer.isSend)
        communicator->send(
            peer, {.kind = Header::Data, .envelope = transfer.envelope},
            locate(transfer));
    }
    for (const auto &[peer, begun] : totals)
      communicator->begin(peer, Moving, begun);
  }

  bool receive(const Transfer &transfer) {
    const Envelope &expected = transfer.envelope;
    auto &inbox = communicator->peers[transfer.peer].inboxes[expected.channel];
    if (inbox.empty())
      return false;
    const auto &[envelope, bytes] = inbox.front();
    if (envelope != expected)
      communicator->breakContract(
          concat(expected.channel == Collective ? "mismatched all-gather: rank "
                                                : "mismatched message: rank ",
                 transfer.peer, " sends ", describe(envelope), ", but rank ",
                 communicator->rank, " receives ", describe(expected)));
    std::ranges::copy(bytes, locate(transfer).begin());
    inbox.pop_front();
    return true;
  }

  Communicator::Pointer communicator;
  /// Those that have yet to end.
  std::vector<Transfer> transfers;
  std::map<int, Totals> totals;
};
} // namespace

/// Returns the transfers without the receives that leave their bytes in place.
static std::vector<Transfer> pairOwnTransfers(std::vector<Transfer> transfers,
                                              int rank) {
  std::deque<uint64_t> sources[NumChannels];
  for (const Transfer &transfer : transfers)
    if (transfer.peer == rank && transfer.isSend)
      sources[transfer.envelope.channel].push_back(transfer.address);
  std::erase_if(transfers, [&](const Transfer &transfer) {
    if (transfer.peer != rank || transfer.isSend)
      return false;
    std::deque<uint64_t> &queue = sources[transfer.envelope.channel];
    if (queue.empty())
      fail(invalidUsage, "a receive from itself has no send in the group");
    bool isInPlace = queue.front() == transfer.address;
    queue.pop_front();
    return isInPlace;
  });
  if (!sources[PointToPoint].empty())
    fail(invalidUsage, "a send to itself has no receive in the group");
  return transfers;
}

Work makeExchange(const Communicator::Pointer &communicator,
                  const std::vector<Transfer> &transfers) {
  Work work{.name = concat("an NCCL group of rank ", communicator->rank),
            .run = Exchange(communicator, transfers),
            .sequence = communicator->sequence,
            .heldByGraphs = communicator->heldByGraphs};
  Effects &effects = work.effects;
  for (const Transfer &transfer :
       pairOwnTransfers(transfers, communicator->rank)) {
    Range range{transfer.address, transfer.address + transfer.getBytes()};
    if (effects.writes.find(range) ||
        (!transfer.isSend && effects.reads.find(range)))
      fail(invalidUsage, "a receive overlaps another buffer of its group, at ",
           communicator->device.memory.describe(range.begin));
    (transfer.isSend ? effects.reads : effects.writes)
        .add(range.begin, range.size());
  }
  return work;
}

} // namespace moe::emulator::nccl
