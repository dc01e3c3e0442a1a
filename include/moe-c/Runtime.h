// The C API that loads and runs compiled modules. Link with -lmoe-runtime.
//
// Any function may be called from several threads at once, on the same module
// too, as long as each run has its own results and workspace. None prints,
// aborts or throws.

#ifndef MOE_C_RUNTIME_H
#define MOE_C_RUNTIME_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOE_API __attribute__((visibility("default")))
#define MOE_FALLIBLE MOE_API __attribute__((warn_unused_result))

/// Rises whenever a declaration in this header changes its meaning.
#define MOE_RUNTIME_VERSION 1

/// The most threads that a call can use.
#define MOE_MAX_THREADS 4096

/// The MOE_RUNTIME_VERSION that the library was built with.
MOE_API int moeGetRuntimeVersion(void);

/// The threads that a count of 0 stands for: OpenMP's limit for the calling
/// thread, which OMP_NUM_THREADS and omp_set_num_threads set.
MOE_API int moeGetDefaultThreads(void);

//===----------------------------------------------------------------------===//
// Statuses
//===----------------------------------------------------------------------===//

/// NULL for success. Any other status must be given to moeStatusDestroy.
typedef struct MoeError *MoeStatus;

typedef enum MoeStatusCode {
  MoeOk,
  MoeInvalidArgument, ///< The call was refused before anything ran.
  MoeInvalidModule,   ///< The file is unreadable, damaged or of another kind.
  MoeUnsupported,     ///< This machine lacks something that the module needs.
  MoeOutOfMemory,
  MoeDeviceError, ///< The CUDA driver reported a failure.
  MoeDataFault,   ///< A kernel met an expert id, slot or count out of range.
  MoeInternalError,
  MoeReceiveBoundExceeded, ///< More rows would reach a rank than it allows.
  /// A rank is dead or stalled, or the transport failed. The communicator can
  /// then only be destroyed.
  MoeCommunicationError
} MoeStatusCode;

MOE_API MoeStatusCode moeStatusGetCode(MoeStatus status);
/// The cause, in words. The text lives as long as the status.
MOE_API const char *moeStatusGetMessage(MoeStatus status);
MOE_API void moeStatusDestroy(MoeStatus status);

//===----------------------------------------------------------------------===//
// Modules
//===----------------------------------------------------------------------===//

typedef struct MoeModule MoeModule;
typedef struct MoeFunction MoeFunction;
/// See moe-c/Communicator.h.
typedef struct MoeCommunicator MoeCommunicator;

/// The first size of a tensor whose number of rows each call decides.
#define MOE_DYNAMIC (-1)

/// The ranks that run a module. Rank e * tensor + t holds run number e of the
/// experts, and slice t of each. Ranks with the same e have the same shard of
/// the batch, but with `sequence` each has its own.
typedef struct MoeGrid {
  int expert, tensor, sequence;
} MoeGrid;

typedef enum MoeHolding {
  MoeHoldsWhole,   ///< The tensor, but for the axes that are cut.
  MoeHoldsTokens,  ///< The rows of the rank's shard.
  MoeHoldsLocal,   ///< A value of that shard, such as a loss.
  MoeHoldsPartial, ///< A term of a sum over the grid's `expert` axis.
  MoeHoldsSeed     ///< A seed, whose offset also counts earlier shards' tokens.
} MoeHolding;

/// What a rank holds of a tensor.
typedef struct MoePlacement {
  MoeHolding kind;
  /// The axes that are cut over those of the grid, or -1. Each of the `blocks`
  /// equal blocks of `tensorAxis` is cut by itself.
  int expertAxis, tensorAxis;
  int64_t blocks;
} MoePlacement;

/// An argument or a result, with the shape that it has on one rank.
typedef struct MoeTensorInfo {
  const char *name;
  DLDataType dtype;
  int ndim;
  /// Only the first size can be MOE_DYNAMIC.
  const int64_t *shape;
  /// The shape of the uint8 tensor that holds this argument when packed: its
  /// matrices, and the bytes of each. Both are 0 if it cannot be packed.
  int64_t packedShape[2];
  MoePlacement placement;
} MoeTensorInfo;

typedef struct MoeFunctionInfo {
  const char *name;
  size_t numArguments, numResults;
  const MoeTensorInfo *arguments, *results;
  /// In a training step, the function that runs before this one, or else NULL.
  /// It comes earlier in the module. An argument that is named like a `saved.N`
  /// result or an argument of an earlier function of the step is that tensor.
  const MoeFunction *follows;
} MoeFunctionInfo;

typedef struct MoeModuleInfo {
  /// kDLCPU or kDLCUDA.
  DLDeviceType deviceType;
  /// What the module was compiled for, as a value of moe-compile's --target.
  const char *target;
  /// The IR that it was compiled from.
  const char *source;
  size_t numFunctions;
  const MoeFunction *const *functions;
  MoeGrid grid;
} MoeModuleInfo;

/// Loads what moe-compile wrote. The module keeps a copy of the bytes, so the
/// file may then change. It is native code: load only what you trust. On
/// failure `*out` is NULL.
MOE_FALLIBLE MoeStatus moeModuleLoad(const char *path, MoeModule **out);
MOE_FALLIBLE MoeStatus moeModuleLoadFromMemory(const void *bytes, size_t size,
                                               MoeModule **out);

/// Frees the module, its functions and their descriptions. Its runs must have
/// finished.
MOE_API void moeModuleDestroy(MoeModule *module);

/// These two return NULL only if given NULL.
MOE_API const MoeModuleInfo *moeModuleGetInfo(const MoeModule *module);
MOE_API const MoeFunctionInfo *moeFunctionGetInfo(const MoeFunction *function);

/// Whether result number `result` may be the very memory of argument number
/// `argument`, which must then be dense. So a gradient accumulates in place.
/// It gives 0 for a number that is out of range, and for NULL.
MOE_API int moeFunctionCanOverwrite(const MoeFunction *function, size_t result,
                                    size_t argument);

/// Finds a function by name. A `name` of NULL stands for the only function.
MOE_FALLIBLE MoeStatus moeModuleFindFunction(const MoeModule *module,
                                             const char *name,
                                             const MoeFunction **out);

/// Loads the module's kernels on `device`, which the first run there otherwise
/// does. Call it before capturing a CUDA graph.
MOE_FALLIBLE MoeStatus moeModulePrepare(const MoeModule *module,
                                        DLDevice device);

/// Waits for `stream`, then reports and clears the faults that this module's
/// kernels have met on `device`. On the CPU a run reports its own faults.
MOE_FALLIBLE MoeStatus moeModuleCheckFaults(const MoeModule *module,
                                            DLDevice device, void *stream);

//===----------------------------------------------------------------------===//
// Running
//
// Tensors are dense and row-major, but for an argument whose first size is
// dynamic, whose rows may be any distance apart. On the CPU they are aligned to
// their elements, and on CUDA to 16 bytes.
//===----------------------------------------------------------------------===//

/// The alignment of the workspace and of packed arguments, in bytes.
#define MOE_BUFFER_ALIGNMENT 64

/// One call of a function. Fields that do not apply stay 0.
typedef struct MoeCall {
  /// Either every argument that can be packed is, or none is.
  const DLTensor *arguments;
  size_t numArguments;
  /// No result may overlap another tensor or the workspace, but as
  /// moeFunctionCanOverwrite allows.
  const DLTensor *results;
  size_t numResults;
  /// Scratch memory on the tensors' device. Its contents do not matter.
  void *workspace;
  size_t workspaceBytes;
  /// CPU: the most threads to use, or 0 for moeGetDefaultThreads().
  int threads;
  /// CUDA: a stream of the device's primary context, or NULL for the default.
  void *stream;
  /// For a module of several ranks, which must all make the call.
  MoeCommunicator *communicator;
  /// The most rows that a ragged exchange may bring to this rank. It sizes the
  /// workspace and the saved tensors, and is the same for a whole step.
  /// moeFunctionGetReceiveRows gives a number that is always enough.
  int64_t receiveRows;
} MoeCall;

/// Writes the `ndim` sizes of result number `result`. Reads only the types and
/// shapes of the call's arguments, so their data need not exist yet.
MOE_FALLIBLE MoeStatus moeFunctionGetResultShape(const MoeFunction *function,
                                                 const MoeCall *call,
                                                 size_t result, int64_t *shape);

/// Gives the least `workspaceBytes`. Reads only the types and shapes of the
/// call's arguments, and its `threads`.
MOE_FALLIBLE MoeStatus moeFunctionGetWorkspaceSize(const MoeFunction *function,
                                                   const MoeCall *call,
                                                   size_t *bytes);

/// Checks the call and runs it, allocating nothing. On the CPU it returns when
/// the results are written, and each thread needs 256 KB of stack. On CUDA it
/// enqueues the kernels and does not wait, so the stream may be capturing.
MOE_FALLIBLE MoeStatus moeFunctionRun(const MoeFunction *function,
                                      const MoeCall *call);

/// `name` lives as long as the module. Zeroing memory counts as a kernel too,
/// which is named "clear".
typedef void MoeKernelCallback(void *context, const char *name,
                               double milliseconds);

/// CUDA: runs the call with events between its kernels, waits, and reports each
/// kernel in turn. The events keep kernels from overlapping, so the times add
/// up to more than that of a run.
MOE_FALLIBLE MoeStatus moeFunctionProfile(const MoeFunction *function,
                                          const MoeCall *call,
                                          MoeKernelCallback *report,
                                          void *context);

/// A stage, or a group of messages.
typedef struct MoeEvent {
  const char *name;
  /// 0 for stages, and 1 or 2 for messages on the first or second stream.
  int track;
  /// In milliseconds since the call began.
  double start, end;
  /// Of messages: what this rank sent to others.
  uint64_t bytes;
  /// Of the stage that routes rows to this rank's experts: the rows of each.
  const int32_t *counts;
  size_t numCounts;
} MoeEvent;

/// `event` is valid only during the callback.
typedef void MoeEventCallback(void *context, const MoeEvent *event);

/// Runs the call, waits, and reports what ran when.
MOE_FALLIBLE MoeStatus moeFunctionTrace(const MoeFunction *function,
                                        const MoeCall *call,
                                        MoeEventCallback *report,
                                        void *context);

/// Packs argument number `argument` into `packed`, a uint8 tensor of its
/// `packedShape`, on up to `threads` threads. Of a 3-D argument, `source` may
/// hold just some experts, starting with number `first`.
MOE_FALLIBLE MoeStatus moeFunctionPack(const MoeFunction *function,
                                       size_t argument, const DLTensor *source,
                                       int64_t first, const DLTensor *packed,
                                       int threads);

//===----------------------------------------------------------------------===//
// CUDA graphs, for programs that do not capture streams of their own.
//===----------------------------------------------------------------------===//

typedef struct MoeGraph MoeGraph;

/// Checks the call and captures it, without running it or using its stream. The
/// graph keeps the tensors' shapes and addresses, not their values. They, the
/// workspace and the module must outlive its launches. On failure `*out` is
/// NULL.
MOE_FALLIBLE MoeStatus moeGraphCreate(const MoeFunction *function,
                                      const MoeCall *call, MoeGraph **out);
/// Enqueues the captured call on `stream`, and does not wait.
MOE_FALLIBLE MoeStatus moeGraphLaunch(const MoeGraph *graph, void *stream);
MOE_API void moeGraphDestroy(MoeGraph *graph);

//===----------------------------------------------------------------------===//
// Devices, for programs that have no other way to reach one. Each call serves
// both the CPU and CUDA, and has finished its work when it returns.
//===----------------------------------------------------------------------===//

typedef struct MoeDeviceInfo {
  char name[256];
  uint64_t availableBytes;
  /// CUDA: the size of the L2 cache.
  uint64_t cacheBytes;
} MoeDeviceInfo;

MOE_FALLIBLE MoeStatus moeDeviceGetInfo(DLDevice device, MoeDeviceInfo *info);

/// Gives 90 if GPU number `gpu` is an sm_90. It creates no context there.
MOE_FALLIBLE MoeStatus moeGetComputeCapability(int gpu, int *out);

/// Gives memory aligned for any use here, and NULL for 0 bytes. On the CPU,
/// large blocks are put on huge pages.
MOE_FALLIBLE MoeStatus moeDeviceAllocate(DLDevice device, size_t bytes,
                                         void **out);
MOE_FALLIBLE MoeStatus moeDeviceFree(DLDevice device, void *memory);

MOE_FALLIBLE MoeStatus moeDeviceUpload(DLDevice device, void *memory,
                                       const void *host, size_t bytes);
MOE_FALLIBLE MoeStatus moeDeviceDownload(DLDevice device, void *host,
                                         const void *memory, size_t bytes);
MOE_FALLIBLE MoeStatus moeDeviceFill(DLDevice device, void *memory,
                                     uint8_t value, size_t bytes);
MOE_FALLIBLE MoeStatus moeDeviceSynchronize(DLDevice device, void *stream);

/// Calls `work(context)` and gives the time that it took. On CUDA, that is the
/// time between events put on `stream` before and after it. A failure of `work`
/// is handed on.
MOE_FALLIBLE MoeStatus moeDeviceTime(DLDevice device, void *stream,
                                     MoeStatus (*work)(void *context),
                                     void *context, double *milliseconds);

#ifdef __cplusplus
} // extern "C"
#endif

#endif // MOE_C_RUNTIME_H
