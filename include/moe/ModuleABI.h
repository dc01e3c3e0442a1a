// Where a compiled module and the runtime meet. Users need moe-c/Runtime.h.
//
// A module is an ELF shared object that imports nothing but memcpy, memmove and
// memset. It exports `moe_manifest`, a JSON text that ends in a zero byte:
//
//   {"abi": 1,
//    "target": "cpu",             or "cuda"
//    "features": ["avx2", "fma"], LLVM's names of what the host CPU must have
//    "sm": 80,                    CUDA: the least compute capability
//    "exact_sm": false,           CUDA: no later one will do, as for sm_90a
//    "kernels": [{                CUDA
//      "name": "k0", "threads": 128, "shared_bytes": 0,
//      "start": "after"}],        or "early" or "together"; see below
//    "grid": {"expert": 2, "tensor": 1, "sequence": false},   if not one rank
//    "functions": [{
//      "name": "layer",
//      "follows": 0,              in a step: an earlier function's number
//      "arguments": [{
//        "name": "x", "dtype": "bf16",   f32 bf16 f16 f64 i8 i32 i64
//        "shape": [-1, 2048],            only the first size may be -1
//        "max_rows": 268435455,          if it is -1: the most it may be
//        "packed_bytes": 0,              if not 0: see MoeAbiPack
//        "placement": {"kind": "whole",  with a grid, and for results too: as
//          "expert_axis": 0, "tensor_axis": 1, "blocks": 2}}],  #moe.placement
//      "results": [{
//        "name": "y", "dtype": "bf16", "shape": [-1, 2048],
//        "rows": {"argument": 0, "times": 1},         if the first size is -1
//        "overwrites": [0]}],            arguments whose memory it may be
//      "equal": [[{"argument": 0, "times": 1}, {"times": 64}]],
//      "collectives": {           if it communicates
//        "hash": "9f2c...",       of its program, which all ranks must share
//        "facts": {"top_k": "8"}, what to compare if they do not
//        "max_receive_rows": 268435455,
//        "sums": [{"ranks": 2, "rows": {"argument": 0, "times": 1}}],
//        "layouts": [{
//          "ranks": 2, "stride": 1, "experts": 64,   experts on each rank
//          "tokens": true, "chunks": 4, "groups": 1,
//          "fixed_rows": 16,      to each rank; or else the most that can be:
//          "sent_rows": {"argument": 0, "times": 2}, "choices": 2}]}}]}
//
// {"argument": a, "times": n} is n times the first size of argument a, or just
// n without "argument". {"received": true, "times": n} is n times the call's
// `receiveRows`. The two sizes of each pair in "equal" must agree, and so must
// the rows of each of "sums" on each run of that many ranks.
//
// A layout says where the rows of some exchanges lie, among `ranks` ranks that
// are `stride` apart. On their source they are sorted by rank and expert, with
// a count for each. On the experts' side they are sorted by expert and then by
// source. With "tokens" they are sorted by source and then by expert instead,
// and rotated to start at the middle (rounded down) of the rank's own rows.
// Chunk c of N such rows is [c N / chunks, (c + 1) N / chunks), and group g of
// L experts is [g L / groups, (g + 1) L / groups).
//
// A kernel starts "after" the stream's earlier work has ended. One that starts
// "early" is a programmatic dependent launch, and waits for that work itself.
// With "together" it starts after, as a cooperative launch, so that its blocks
// may wait for each other.
//
// Function number F has the symbols `moe_run_F` and `moe_workspace_F`, and its
// argument A, if it can be packed, `moe_pack_F_A`. A CUDA module also exports
// `moe_ptx`, the text of its kernels. `moe_source` is the IR that the module
// was compiled from, as text. Both end in a zero byte.

#ifndef MOE_MODULEABI_H
#define MOE_MODULEABI_H

#include <stdint.h>

#define MOE_ABI_VERSION 1

/// The alignment of the workspace and of packed weights, in bytes.
#define MOE_ABI_ALIGNMENT 64

/// On CUDA, tensors start at a multiple of this many bytes, and their row
/// stride in bytes is a multiple of gcd(this, bytes in a row).
#define MOE_ABI_DEVICE_ALIGNMENT 16

/// What kernels can find wrong in the caller's data.
enum MoeAbiFaultKind {
  MoeAbiFaultExpertId, ///< An id outside [-1, experts).
  MoeAbiFaultSlot,     ///< A slot outside [-1, rows).
  MoeAbiFaultCount,    ///< A count that is negative or passes the last row.
  MoeAbiNumFaultKinds
};

/// A kernel that finds a fault stores 1 and the value, and goes on as if the
/// route or the group were empty. Only the runtime clears it.
typedef struct MoeAbiFault {
  int64_t raised, value;
} MoeAbiFault;

/// A stack of matrices, and the boxes in which a Hopper GPU copies them to and
/// from shared memory. Sizes count elements, innermost first. A box's rows are
/// 128 bytes, with the swizzle of that name. Loads fill with zeros past an
/// edge.
typedef struct MoeAbiTensorMap {
  void *data;
  int64_t elementBytes; ///< 2 or 4.
  int64_t sizes[3];     ///< Each is at least 1.
  int64_t strides[2];   ///< Of rows and of matrices, in bytes.
  int64_t boxRows;      ///< Of one matrix.
} MoeAbiTensorMap;

/// As a chunk or a group: all of them.
#define MOE_ABI_ALL (-1)

/// Neighbouring rows of a tensor, and the rank of the communicator at their
/// other end. One with no rows ends a list.
typedef struct MoeAbiSpan {
  int64_t peer, first, rows;
} MoeAbiSpan;

enum MoeAbiSide {
  MoeAbiSourceSide, ///< The messages, where their rows came from.
  MoeAbiExpertSide, ///< The same messages, where the experts are.
  MoeAbiExpertRuns  ///< Those rows in the fewest spans, with no peers.
};

typedef struct MoeAbiCall MoeAbiCall;

/// One thread's share of a parallel loop. The runtime defines it.
typedef struct MoeAbiWorker MoeAbiWorker;

/// Runs on each thread of a parallel loop, and takes items until none is left.
/// `thread` is below the call's `threads`, and unique within the loop.
typedef void MoeAbiTask(const int64_t *arguments, int64_t thread,
                        MoeAbiWorker *worker,
                        int64_t (*next)(MoeAbiWorker *worker));

/// One call of a function. Every field is 8 bytes.
struct MoeAbiCall {
  /// The data of the arguments, then of the results. All are dense but for
  /// `rowStrides`, and no result overlaps another tensor or the workspace,
  /// unless it is exactly an argument that it "overwrites".
  void *const *tensors;
  /// For each argument whose first size is -1: that size, and the distance
  /// between its rows in elements.
  const int64_t *rows;
  const int64_t *rowStrides;
  void *workspace;
  /// MoeAbiNumFaultKinds entries, in the memory that kernels run on.
  MoeAbiFault *faults;

  /// CPU: the most threads that a loop uses. The workspace depends on it.
  int64_t threads;
  /// CPU: 1 if every argument that can be packed is, and 0 if none is.
  int64_t packed;
  /// CPU: runs `task` on up to `threads` threads and waits for them. `next`
  /// hands out each of the `items` (below 2^31) once, and then -1. Items differ
  /// in cost. Tasks prefetch on the guess that they get item i + 1 after i.
  void (*parallelFor)(MoeAbiCall *call, int64_t items, MoeAbiTask *task,
                      const int64_t *arguments);

  /// CUDA: the device's number of multiprocessors.
  int64_t multiprocessors;
  /// CUDA: enqueues the manifest's kernel number `kernel` on a 1-D grid. Its
  /// parameters are the `maps`, each encoded in 128 bytes, and then
  /// `arguments`. With no blocks it does nothing. After a failure, which the
  /// runtime remembers, it does nothing for the whole call.
  void (*launch)(MoeAbiCall *call, int64_t kernel, int64_t blocks,
                 const MoeAbiTensorMap *maps, int64_t mapCount,
                 const int64_t *arguments, int64_t count);
  /// CUDA: enqueues the zeroing of `words` 32-bit words, which may be none.
  void (*clear)(MoeAbiCall *call, void *data, int64_t words);

  /// NULL, or else called after each stage, with a name that lives as long as
  /// the module. After the routing of experts' rows it also gets their counts.
  void (*observe)(MoeAbiCall *call, const char *name, const int32_t *counts,
                  int64_t experts);

  // The rest serves a function with "collectives". Pointers to tensors are in
  // the memory that kernels run on. Each step comes after the earlier kernels.

  int64_t rank, receiveRows;
  /// Set by the runtime once a step has failed. Further steps do nothing, and
  /// the function returns after the next `shareCounts` or `wait`.
  int64_t failed;
  /// Waits until all ranks know each other's `counts` for `layout`. `received`
  /// is NULL, or gets the rows that will arrive for each of this rank's
  /// experts.
  void (*shareCounts)(MoeAbiCall *call, int64_t layout, const int32_t *counts,
                      int32_t *received);
  /// The spans of a part, valid until the next call. Messages between two ranks
  /// come in the same order on both. A layout of a fixed size needs no counts.
  const MoeAbiSpan *(*listSpans)(MoeAbiCall *call, int64_t layout,
                                 int64_t chunk, int64_t group, int64_t side);
  /// Sends and receives come in groups, which mean what they do in NCCL. A peer
  /// may be this rank, a group may be empty, and a message is not. Groups of
  /// one `stream` (0 or 1) run in order, beside later kernels.
  void (*groupStart)(MoeAbiCall *call, const char *name, int64_t stream);
  void (*send)(MoeAbiCall *call, const void *data, int64_t bytes, int64_t peer);
  void (*receive)(MoeAbiCall *call, void *data, int64_t bytes, int64_t peer);
  void (*groupEnd)(MoeAbiCall *call);
  /// Holds later kernels back until a group has ended. Groups are numbered from
  /// 0 in each call, and the function waits for each once.
  void (*wait)(MoeAbiCall *call, int64_t group);
};

typedef void MoeAbiRun(MoeAbiCall *call);

/// The workspace's size in bytes. Reads only `rows`, `receiveRows` and
/// `threads`. It cannot overflow within the manifest's limits and 4096 threads.
typedef int64_t MoeAbiWorkspace(const MoeAbiCall *call);

/// Packs one matrix of an argument into `packed_bytes` bytes: one expert of a
/// 3-D argument, or the whole of a 2-D one. A packed argument is its packed
/// matrices, one after another.
typedef void MoeAbiPack(const void *matrix, void *packed);

#endif // MOE_MODULEABI_H
