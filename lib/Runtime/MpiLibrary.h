// The part of Open MPI's binary interface that the runtime uses. It is declared
// here and found at run time, so that neither building nor one rank needs MPI.

#ifndef MOE_RUNTIME_MPILIBRARY_H
#define MOE_RUNTIME_MPILIBRARY_H

#include "Error.h"

namespace moe::runtime::mpi {

/// A communicator, datatype, error handler or request.
using Handle = void *;

enum : int { Success = 0, ThreadSerialized = 2, ThreadMultiple = 3 };
constexpr int maxErrorLength = 256;

struct Status {
  int source, tag, error, cancelled;
  size_t count;
};

// X(member, symbol, parameters...)
#define MOE_MPI_FUNCTIONS(X)                                                   \
  X(init, MPI_Init_thread, int *, char ***, int, int *)                        \
  X(finalize, MPI_Finalize)                                                    \
  X(isInitialized, MPI_Initialized, int *)                                     \
  X(isFinalized, MPI_Finalized, int *)                                         \
  X(getThreadLevel, MPI_Query_thread, int *)                                   \
  X(isMainThread, MPI_Is_thread_main, int *)                                   \
  X(getErrorString, MPI_Error_string, int, char *, int *)                      \
  X(setErrorHandler, MPI_Comm_set_errhandler, Handle, Handle)                  \
  X(getRank, MPI_Comm_rank, Handle, int *)                                     \
  X(getSize, MPI_Comm_size, Handle, int *)                                     \
  X(isInter, MPI_Comm_test_inter, Handle, int *)                               \
  X(duplicate, MPI_Comm_idup, Handle, Handle *, Handle *)                      \
  X(free, MPI_Comm_free, Handle *)                                             \
  X(send, MPI_Isend, const void *, int, Handle, int, int, Handle, Handle *)    \
  X(receive, MPI_Irecv, void *, int, Handle, int, int, Handle, Handle *)       \
  X(test, MPI_Test, Handle *, int *, Status *)                                 \
  X(testSome, MPI_Testsome, int, Handle *, int *, int *, Status *)             \
  X(getCount, MPI_Get_count, const Status *, Handle, int *)                    \
  X(cancel, MPI_Cancel, Handle *)

// X(member, symbol)
#define MOE_MPI_OBJECTS(X)                                                     \
  X(world, ompi_mpi_comm_world)                                                \
  X(noCommunicator, ompi_mpi_comm_null)                                        \
  X(noRequest, ompi_request_null)                                              \
  X(byte, ompi_mpi_byte)                                                       \
  X(errorsReturn, ompi_mpi_errors_return)

/// Throws what MPI has to say about `result`, which `call` returned.
[[noreturn]] void failWith(int result, const char *call);

/// A function of MPI. Calling it throws if it fails.
template <typename... Parameters>
struct Entry {
  void operator()(Parameters... arguments) const {
    if (int result = unchecked(arguments...))
      failWith(result, symbol);
  }

  const char *symbol;
  int (*unchecked)(Parameters...);
};

struct Library {
  /// Whether MPI has been initialised, and not yet finalised.
  bool isActive() const;

#define MOE_DECLARE(member, symbol, ...) Entry<__VA_ARGS__> member{#symbol};
  MOE_MPI_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE
#define MOE_DECLARE(member, symbol) Handle member;
  MOE_MPI_OBJECTS(MOE_DECLARE)
#undef MOE_DECLARE
};

/// Opens Open MPI on first use, or fails for the lack of it.
const Library &getLibrary();

/// Whether the process already has Open MPI, and that is active.
bool isRunning();

/// Initialises MPI unless that has been done, and then finalises it at exit.
void start(double timeout);

/// Keeps the exit from waiting for ranks that may never come.
void noteFailure() noexcept;

} // namespace moe::runtime::mpi

#endif // MOE_RUNTIME_MPILIBRARY_H
