// Runs the first function of a module that is linked in, with no C library and
// no runtime, on x86-64 or AArch64 Linux.
//
// Standard input holds a Request, an Argument and its data for each argument,
// and the bytes in each result. Standard output gets the results' data and the
// number of tile products that were emulated. Every number is an int64_t.

#include "Driver.h"
#include "moe/ModuleABI.h"

#include <stddef.h>

typedef struct Request {
  int64_t packed, arguments, results;
} Request;

typedef struct Argument {
  int64_t bytes, rows, rowStride, matrices, packedBytes;
} Argument;

#ifdef __x86_64__
enum { Read = 0, Write = 1, Map = 9, Protect = 10, Exit = 231 };
#else
enum { Read = 63, Write = 64, Map = 222, Protect = 226, Exit = 94 };
#endif

enum { MaxTensors = 32, Threads = 3, LargestPage = 1 << 16 };

// The linker and the ABI choose these names.
// NOLINTBEGIN(readability-identifier-naming)
#define EACH_ARGUMENT(F)                                                       \
  F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11)
#define DECLARE_PACKER(number)                                                 \
  __attribute__((weak)) MoeAbiPack moe_pack_0_##number;
#define LIST_PACKER(number) moe_pack_0_##number,
EACH_ARGUMENT(DECLARE_PACKER)
MoeAbiRun moe_run_0;
MoeAbiWorkspace moe_workspace_0;
void _start(void);
// NOLINTEND(readability-identifier-naming)

static MoeAbiPack *const packers[MaxTensors] = {EACH_ARGUMENT(LIST_PACKER)};

__attribute__((weak)) void enableTiles(void) {}
__attribute__((weak)) void requireTilesReleased(void) {}
__attribute__((weak)) int64_t countEmulatedProducts(void) { return 0; }

void *memmove(void *to, const void *from, size_t bytes) {
  for (size_t step = 0; step < bytes; ++step) {
    size_t i = (uintptr_t)to < (uintptr_t)from ? step : bytes - 1 - step;
    ((char *)to)[i] = ((const char *)from)[i];
  }
  return to;
}

void *memcpy(void *to, const void *from, size_t bytes) {
  return memmove(to, from, bytes);
}

void *memset(void *to, int value, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i)
    ((char *)to)[i] = (char)value;
  return to;
}

int64_t callLinux(int64_t number, int64_t a, int64_t b, int64_t c, int64_t d,
                  int64_t e) {
#ifdef __x86_64__
  __asm__ volatile("mov %4, %%r10; mov %5, %%r8; xor %%r9d, %%r9d; syscall"
                   : "+a"(number)
                   : "D"(a), "S"(b), "d"(c), "r"(d), "r"(e)
                   : "rcx", "r8", "r9", "r10", "r11", "memory");
#else
  __asm__ volatile("mov x8, %0; mov x0, %1; mov x1, %2; mov x2, %3\n"
                   "mov x3, %4; mov x4, %5; mov x5, 0; svc 0; mov %0, x0"
                   : "+r"(number)
                   : "r"(a), "r"(b), "r"(c), "r"(d), "r"(e)
                   : "x0", "x1", "x2", "x3", "x4", "x5", "x8", "memory");
#endif
  return number;
}

void require(int condition, const char *message) {
  if (condition)
    return;
  for (; *message; ++message)
    callLinux(Write, 2, (int64_t)message, 1, 0, 0);
  callLinux(Exit, 1, 0, 0, 0, 0);
}

/// Reads standard input or writes standard output.
static void transfer(int direction, void *data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    int64_t moved = callLinux(direction, direction == Write,
                              (int64_t)data + done, bytes - done, 0, 0);
    require(moved > 0, "a pipe closed early");
    done += moved;
  }
}

/// Gives 0xFF bytes that end where a forbidden page begins.
static char *allocate(int64_t bytes) {
  enum { ReadWrite = 3, PrivateAnonymous = 0x22 };
  int64_t usable = (bytes / LargestPage + 1) * LargestPage;
  int64_t end = usable + callLinux(Map, 0, usable + LargestPage, ReadWrite,
                                   PrivateAnonymous, -1);
  require(callLinux(Protect, end, LargestPage, 0, 0, 0) == 0, "out of memory");
  return memset((char *)(end - bytes), 0xFF, bytes);
}

static char *allocateAligned(int64_t bytes) {
  return allocate((bytes + MOE_ABI_ALIGNMENT - 1) & -MOE_ABI_ALIGNMENT);
}

struct MoeAbiWorker {
  int64_t next, end;
};

static int64_t takeItem(MoeAbiWorker *worker) {
  return worker->next < worker->end ? worker->next++ : -1;
}

/// Plays the threads one after another, the last first.
static void parallelFor(MoeAbiCall *call, int64_t items, MoeAbiTask *task,
                        const int64_t *arguments) {
  for (int64_t thread = call->threads - 1; thread >= 0; --thread) {
    MoeAbiWorker worker = {items * thread / call->threads,
                           items * (thread + 1) / call->threads};
    task(arguments, thread, &worker, takeItem);
    requireTilesReleased();
  }
}

static char *pack(MoeAbiPack *packer, const Argument *argument, char *plain) {
  require(packer != NULL, "an argument has no function to pack it");
  char *packed = allocateAligned(argument->matrices * argument->packedBytes);
  for (int64_t i = 0; i < argument->matrices; ++i)
    packer(plain + i * (argument->bytes / argument->matrices),
           packed + i * argument->packedBytes);
  return packed;
}

#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void _start(void) {
  static void *tensors[MaxTensors];
  static int64_t rows[MaxTensors], rowStrides[MaxTensors], sizes[MaxTensors];
  static MoeAbiFault faults[MoeAbiNumFaultKinds];
  enableTiles();

  Request request = {0};
  transfer(Read, &request, sizeof(request));
  require(request.arguments + request.results <= MaxTensors, "many tensors");
  for (int64_t i = 0; i < request.arguments; ++i) {
    Argument argument = {0};
    transfer(Read, &argument, sizeof(argument));
    tensors[i] = allocate(argument.bytes);
    transfer(Read, tensors[i], argument.bytes);
    if (request.packed && argument.packedBytes)
      tensors[i] = pack(packers[i], &argument, tensors[i]);
    rows[i] = argument.rows;
    rowStrides[i] = argument.rowStride;
  }
  void **results = tensors + request.arguments;
  transfer(Read, sizes, request.results * (int64_t)sizeof(*sizes));
  for (int64_t i = 0; i < request.results; ++i)
    results[i] = allocate(sizes[i]);

  MoeAbiCall call = {.tensors = tensors,
                     .rows = rows,
                     .rowStrides = rowStrides,
                     .faults = faults,
                     .threads = Threads,
                     .packed = request.packed,
                     .parallelFor = parallelFor};
  call.workspace = allocateAligned(moe_workspace_0(&call));
  moe_run_0(&call);
  for (int kind = 0; kind < MoeAbiNumFaultKinds; ++kind)
    require(!faults[kind].raised, "a kernel reported a fault");

  for (int64_t i = 0; i < request.results; ++i)
    transfer(Write, results[i], sizes[i]);
  int64_t products = countEmulatedProducts();
  transfer(Write, &products, sizeof(products));
  callLinux(Exit, 0, 0, 0, 0, 0);
}
