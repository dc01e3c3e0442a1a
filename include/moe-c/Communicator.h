// The ranks that run a partitioned module together. Link with -lmoe-runtime,
// which opens MPI or NCCL when one is first used.
//
// A communicator serves one thread at a time. What is called collective must be
// called by every rank, in the same order. No wait outlasts the timeout.

#ifndef MOE_C_COMMUNICATOR_H
#define MOE_C_COMMUNICATOR_H

#include "moe-c/Runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/// What a timeout of 0 stands for, in seconds.
#define MOE_DEFAULT_TIMEOUT 300

/// What mpirun, srun or torchrun says of this process, or rank 0 of 1 without
/// them. It opens neither MPI nor NCCL.
MOE_FALLIBLE MoeStatus moeGetLaunchedRanks(int *rank, int *ranks);

//===----------------------------------------------------------------------===//
// Making one. Each way is collective, and leaves `*out` NULL on failure.
//===----------------------------------------------------------------------===//

/// Joins the processes that mpirun, srun or torchrun has started: over MPI for
/// kDLCPU, and over NCCL for kDLCUDA, with a GPU for each rank of a host.
MOE_FALLIBLE MoeStatus moeCommunicatorCreate(DLDeviceType deviceType,
                                             double timeoutSeconds,
                                             MoeCommunicator **out);

/// For the CPU, on a duplicate of Open MPI's MPI_Comm that `comm` points to.
MOE_FALLIBLE MoeStatus moeCommunicatorCreateFromMpi(const void *comm,
                                                    double timeoutSeconds,
                                                    MoeCommunicator **out);

/// For CUDA, on a split of an ncclComm_t, which no other thread may use
/// meanwhile.
MOE_FALLIBLE MoeStatus moeCommunicatorCreateFromNccl(void *comm,
                                                     double timeoutSeconds,
                                                     MoeCommunicator **out);

typedef struct MoeMessage {
  void *data;
  size_t bytes;
  int peer;
} MoeMessage;

/// A caller's own way to move host memory, such as torch.distributed's.
typedef struct MoeTransport {
  void *context;
  int rank, ranks;
  /// Sends and receives all the messages at once. Those between two ranks pair
  /// up in order. It returns 0 when all have ended, and anything else if one
  /// failed or `timeoutSeconds` passed, after which it touches none of them.
  /// Calls come one at a time, perhaps from a thread of the runtime.
  int (*exchange)(void *context, const MoeMessage *sends, size_t numSends,
                  const MoeMessage *receives, size_t numReceives,
                  double timeoutSeconds);
} MoeTransport;

MOE_FALLIBLE MoeStatus moeCommunicatorCreateFromTransport(
    const MoeTransport *transport, double timeoutSeconds,
    MoeCommunicator **out);

/// Never blocks for longer than the timeout, and not at all after a failure.
/// Graphs that use the communicator must be destroyed first.
MOE_API void moeCommunicatorDestroy(MoeCommunicator *communicator);

//===----------------------------------------------------------------------===//
// Using one
//===----------------------------------------------------------------------===//

/// What this rank has sent to other ranks.
typedef struct MoeTraffic {
  uint64_t bytes, messages;
} MoeTraffic;

typedef struct MoeCommunicatorInfo {
  int rank, ranks;
  /// Where this rank's tensors must be.
  DLDevice device;
  /// Totals over all calls of functions: of tensors, and of counts and checks.
  MoeTraffic payload, control;
  /// How often those calls have waited for the other ranks' counts or checks.
  uint64_t hostWaits;
} MoeCommunicatorInfo;

/// The totals stay current. It returns NULL only if given NULL.
MOE_API const MoeCommunicatorInfo *
moeCommunicatorGetInfo(const MoeCommunicator *communicator);

/// Collective. Gives a `receiveRows` that suffices for any routing of the
/// ranks' tokens, or 0 if the function has no ragged exchange. Reads only the
/// call's communicator, and the types and shapes of its arguments.
MOE_FALLIBLE MoeStatus moeFunctionGetReceiveRows(const MoeFunction *function,
                                                 const MoeCall *call,
                                                 int64_t *rows);

/// After MoeReceiveBoundExceeded: the rows that would have reached this rank.
MOE_API int64_t
moeCommunicatorGetNeededRows(const MoeCommunicator *communicator);

/// Collective. As moeModuleCheckFaults, but it gives up after the timeout, and
/// reports a fault of any rank on all of them.
MOE_FALLIBLE MoeStatus moeCommunicatorSynchronize(MoeCommunicator *communicator,
                                                  const MoeModule *module,
                                                  void *stream);

/// Collective. As moeDeviceTime, but it gives up after the timeout.
MOE_FALLIBLE MoeStatus moeCommunicatorTime(MoeCommunicator *communicator,
                                           void *stream,
                                           MoeStatus (*work)(void *context),
                                           void *context, double *milliseconds);

/// Collective, and a barrier. If any rank gives an `error` that is not NULL,
/// all fail with the first one and its rank. So do ranks that are meanwhile in
/// a call or another collective, but for moeCommunicatorExchange.
MOE_FALLIBLE MoeStatus moeCommunicatorAgree(MoeCommunicator *communicator,
                                            const char *error);

/// Collective. Moves host memory as MoeTransport's `exchange` does, for
/// programs that have no other way. A peer may be this rank, and a message may
/// be empty.
MOE_FALLIBLE MoeStatus moeCommunicatorExchange(MoeCommunicator *communicator,
                                               const MoeMessage *sends,
                                               size_t numSends,
                                               const MoeMessage *receives,
                                               size_t numReceives);

#ifdef __cplusplus
} // extern "C"
#endif

#endif // MOE_C_COMMUNICATOR_H
