// The C API of communicators: checks pointers, and picks a transport.

#include "Communicator.h"
#include "Function.h"
#include "Guarded.h"
#include "HostTransport.h"
#include "Launcher.h"
#include "NcclJoin.h"
#include "Tensors.h"

#include <cmath>

using namespace moe::runtime;

static double resolveTimeout(double seconds) {
  if (!std::isfinite(seconds) || seconds < 0)
    refuse("the timeout is ", seconds,
           " s, but must be finite and not negative");
  // Longer ones would overflow the clocks.
  constexpr double longest = 1e9;
  return seconds == 0 ? MOE_DEFAULT_TIMEOUT : std::min(seconds, longest);
}

/// `open` makes a transport from a timeout.
template <typename Open>
static MoeStatus create(double seconds, MoeCommunicator **out,
                        const Open &open) {
  return guarded([&] {
    *required(out, "out") = nullptr;
    *out = new MoeCommunicator(open(resolveTimeout(seconds)));
  });
}

static std::unique_ptr<Transport> onHost(std::unique_ptr<Wire> wire,
                                         double timeout) {
  return std::make_unique<HostTransport>(std::move(wire), timeout);
}

MoeStatus moeGetLaunchedRanks(int *rank, int *ranks) {
  return guarded([&] {
    Launcher launcher = Launcher::find().value_or(Launcher{.ranks = 1});
    *required(rank, "rank") = launcher.rank;
    *required(ranks, "ranks") = launcher.ranks;
  });
}

MoeStatus moeCommunicatorCreate(DLDeviceType deviceType, double timeoutSeconds,
                                MoeCommunicator **out) {
  return create(timeoutSeconds, out, [&](double timeout) {
    if (deviceType == kDLCUDA)
      return joinOverNccl(timeout);
    if (deviceType != kDLCPU)
      refuse("the runtime cannot use ", describe(DLDevice{deviceType, 0}));
    return onHost(createLaunchedWire(timeout), timeout);
  });
}

MoeStatus moeCommunicatorCreateFromMpi(const void *comm, double timeoutSeconds,
                                       MoeCommunicator **out) {
  return create(timeoutSeconds, out, [&](double timeout) {
    return onHost(createMpiWire(required(comm, "comm"), timeout), timeout);
  });
}

MoeStatus moeCommunicatorCreateFromNccl(void *comm, double timeoutSeconds,
                                        MoeCommunicator **out) {
  return create(timeoutSeconds, out, [&](double timeout) {
    return joinRanksOfNccl(required(comm, "comm"), timeout);
  });
}

MoeStatus moeCommunicatorCreateFromTransport(const MoeTransport *transport,
                                             double timeoutSeconds,
                                             MoeCommunicator **out) {
  return create(timeoutSeconds, out, [&](double timeout) {
    return onHost(createCallerWire(*required(transport, "transport")), timeout);
  });
}

void moeCommunicatorDestroy(MoeCommunicator *communicator) {
  delete communicator;
}

const MoeCommunicatorInfo *
moeCommunicatorGetInfo(const MoeCommunicator *communicator) {
  return communicator ? &communicator->info : nullptr;
}

MoeStatus moeFunctionGetReceiveRows(const MoeFunction *function,
                                    const MoeCall *call, int64_t *rows) {
  return guarded([&] {
    *required(rows, "rows") =
        required(function, "function")->getReceiveRows(*required(call, "call"));
  });
}

int64_t moeCommunicatorGetNeededRows(const MoeCommunicator *communicator) {
  return communicator ? communicator->neededRows : 0;
}

MoeStatus moeCommunicatorSynchronize(MoeCommunicator *communicator,
                                     const MoeModule *module, void *stream) {
  return guarded([&] {
    required(communicator, "communicator")->synchronize(module, stream);
  });
}

MoeStatus moeCommunicatorTime(MoeCommunicator *communicator, void *stream,
                              MoeStatus (*work)(void *context), void *context,
                              double *milliseconds) {
  return guarded([&] {
    required(work, "work");
    required(milliseconds, "milliseconds");
    *milliseconds = required(communicator, "communicator")->time(stream, [&] {
      check(work(context));
    });
  });
}

MoeStatus moeCommunicatorAgree(MoeCommunicator *communicator,
                               const char *error) {
  return guarded([&] { required(communicator, "communicator")->agree(error); });
}

MoeStatus moeCommunicatorExchange(MoeCommunicator *communicator,
                                  const MoeMessage *sends, size_t numSends,
                                  const MoeMessage *receives,
                                  size_t numReceives) {
  return guarded([&] {
    required(communicator, "communicator")
        ->exchange({numSends ? required(sends, "sends") : nullptr, numSends},
                   {numReceives ? required(receives, "receives") : nullptr,
                    numReceives});
  });
}
