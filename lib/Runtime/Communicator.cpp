// The collectives that a program calls by itself.

#include "Communicator.h"
#include "Module.h"

#include <algorithm>

using namespace moe::runtime;

MoeCommunicator::MoeCommunicator(std::unique_ptr<Transport> transport)
    : info{transport->rank, transport->ranks, transport->device},
      connection(std::move(transport)), agreement(connection, info) {}

void MoeCommunicator::forwardError(Proposal::Purpose purpose, void *stream) {
  MoeError error = getCurrentError();
  agreement.reach({.purpose = purpose, .refusal = &error, .stream = stream});
  throw;
}

void MoeCommunicator::synchronize(const MoeModule *module, void *stream) {
  const CudaProgram *program = nullptr;
  try {
    program = required(module, "module")->prepare(info.device);
  } catch (...) {
    forwardError(Proposal::Synchronize, stream);
  }
  agreement.reach({.purpose = Proposal::Synchronize,
                   .faults = program ? program->getFaults() : nullptr,
                   .stream = stream});
}

double MoeCommunicator::time(void *stream, const std::function<void()> &work) {
  Proposal drain{.purpose = Proposal::Time, .stream = stream};
  if (info.device.device_type == kDLCPU) {
    double milliseconds = getHostDevice().time(stream, work);
    agreement.reach(drain);
    return milliseconds;
  }
  const CudaDevice &device = CudaDevice::get(info.device.device_id);
  CudaDevice::Scope scope(device);
  Stopwatch stopwatch(device, stream);
  work();
  stopwatch.lap();
  // The stopwatch would wait for a stalled rank without end.
  agreement.reach(drain);
  return stopwatch.read().front();
}

void MoeCommunicator::agree(const char *error) {
  MoeError refusal{MoeInvalidArgument, error ? error : ""};
  agreement.reach(
      {.purpose = Proposal::Agree, .refusal = error ? &refusal : nullptr});
}

/// Checks the messages, and leaves in `kept` those that are not empty.
static void keepMessages(const char *name, std::span<const MoeMessage> messages,
                         int ranks, std::vector<MoeMessage> &kept) {
  kept.clear();
  for (size_t i = 0; i < messages.size(); ++i) {
    const MoeMessage &message = messages[i];
    if (message.peer < 0 || message.peer >= ranks)
      refuse(name, "[", i, "] has peer ", message.peer, ", but there are ",
             ranks, " ranks");
    if (message.bytes && !message.data)
      refuse(name, "[", i, "] has ", message.bytes, " bytes, but no data");
    if (message.bytes)
      kept.push_back(message);
  }
}

static std::vector<size_t> listSizes(std::span<const MoeMessage> messages,
                                     int peer) {
  std::vector<size_t> sizes;
  for (const MoeMessage &message : messages)
    if (message.peer == peer)
      sizes.push_back(message.bytes);
  return sizes;
}

void MoeCommunicator::exchange(std::span<const MoeMessage> allSends,
                               std::span<const MoeMessage> allReceives) {
  keepMessages("sends", allSends, info.ranks, sends);
  keepMessages("receives", allReceives, info.ranks, receives);
  if (listSizes(sends, info.rank) != listSizes(receives, info.rank))
    refuse("what rank ", info.rank,
           " sends to itself differs in number or size from what it receives");
  connection.use([&](Transport &transport) {
    transport.exchange({"moeCommunicatorExchange", sends, receives});
  });
}
