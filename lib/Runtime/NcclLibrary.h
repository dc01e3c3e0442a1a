// The part of NCCL's API that the runtime uses. It is declared here and found
// at run time, as the CUDA driver is.

#ifndef MOE_RUNTIME_NCCLLIBRARY_H
#define MOE_RUNTIME_NCCLLIBRARY_H

#include "CudaDriver.h"

namespace moe::runtime::nccl {

using Result = int;
/// A communicator.
using Handle = void *;

enum : int { Success = 0, InProgress = 7, Int8 = 0 };

struct UniqueId {
  char bytes[128];
};

/// That of version 2.18. Later ones add fields, and take defaults for them.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef, version = 21800;
  int blocking, clusterSize, minBlocks, maxBlocks;
  const char *network = nullptr;
  int sharesWithSplits = 0;
};

// X(member, symbol, result, parameters...)
#define MOE_NCCL_FUNCTIONS(X)                                                  \
  X(getErrorString, ncclGetErrorString, const char *, Result)                  \
  X(getLastError, ncclGetLastError, const char *, Handle)                      \
  X(getUniqueId, ncclGetUniqueId, Result, UniqueId *)                          \
  X(join, ncclCommInitRankConfig, Result, Handle *, int, UniqueId, int,        \
    Config *)                                                                  \
  X(split, ncclCommSplit, Result, Handle, int, int, Handle *, Config *)        \
  X(destroy, ncclCommDestroy, Result, Handle)                                  \
  X(abort, ncclCommAbort, Result, Handle)                                      \
  X(getState, ncclCommGetAsyncError, Result, Handle, Result *)                 \
  X(countRanks, ncclCommCount, Result, Handle, int *)                          \
  X(getRank, ncclCommUserRank, Result, Handle, int *)                          \
  X(getDevice, ncclCommCuDevice, Result, Handle, int *)                        \
  X(startGroup, ncclGroupStart, Result)                                        \
  X(endGroup, ncclGroupEnd, Result)                                            \
  X(send, ncclSend, Result, const void *, size_t, int, int, Handle,            \
    cuda::Handle)                                                              \
  X(receive, ncclRecv, Result, void *, size_t, int, int, Handle, cuda::Handle)

struct Library {
#define MOE_DECLARE(member, symbol, Returned, ...)                             \
  Returned (*member)(__VA_ARGS__);
  MOE_NCCL_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE
};

/// Opens NCCL on first use, or fails for the lack of it.
const Library &getLibrary();

/// Fails with what NCCL has to say, unless `result` is Success or InProgress.
/// `work` is what gave it, as in "dispatch failed".
void check(Result result, std::string_view work);

} // namespace moe::runtime::nccl

#endif // MOE_RUNTIME_NCCLLIBRARY_H
