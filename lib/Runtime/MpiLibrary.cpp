// Opens Open MPI, and starts and ends it without ever hanging.

#include "MpiLibrary.h"
#include "Patience.h"

#include <atomic>
#include <cstdlib>
#include <dlfcn.h>
#include <future>
#include <unistd.h>

using namespace moe::runtime;

/// Open MPI 3 to 5 have this name, and one binary interface.
constexpr const char *soname = "libmpi.so.40";

static void *findSymbol(void *library, const char *symbol) {
  void *address = dlsym(library, symbol);
  if (!address)
    fail(MoeUnsupported, soname, " is not Open MPI's: it has no ", symbol);
  return address;
}

static mpi::Library openLibrary() {
  // Open MPI's plug-ins look for its symbols globally. It is never closed.
  void *handle = dlopen(soname, RTLD_NOW | RTLD_GLOBAL);
  if (!handle)
    fail(MoeUnsupported,
         "several ranks on the CPU need Open MPI, which is missing (",
         dlerror(), ")");
  mpi::Library library;
#define MOE_RESOLVE(member, name, ...)                                         \
  library.member.unchecked =                                                   \
      reinterpret_cast<decltype(library.member.unchecked)>(                    \
          findSymbol(handle, #name));
  MOE_MPI_FUNCTIONS(MOE_RESOLVE)
#undef MOE_RESOLVE
  // A program that links MPI may hold the copies that the library itself uses.
#define MOE_RESOLVE(member, name)                                              \
  library.member = findSymbol(RTLD_DEFAULT, #name);
  MOE_MPI_OBJECTS(MOE_RESOLVE)
#undef MOE_RESOLVE
  return library;
}

const mpi::Library &mpi::getLibrary() {
  static const Library library = openLibrary();
  return library;
}

void mpi::failWith(int result, const char *call) {
  char text[maxErrorLength] = "";
  int length = 0;
  getLibrary().getErrorString.unchecked(result, text, &length);
  fail(MoeCommunicationError, call, " gave ",
       length ? text : concat("error ", result));
}

bool mpi::Library::isActive() const {
  int hasStarted = 0, hasEnded = 0;
  isInitialized.unchecked(&hasStarted);
  isFinalized.unchecked(&hasEnded);
  return hasStarted && !hasEnded;
}

bool mpi::isRunning() {
  return dlopen(soname, RTLD_NOW | RTLD_NOLOAD) && getLibrary().isActive();
}

static std::atomic<bool> hasFailed;

void mpi::noteFailure() noexcept { hasFailed = true; }

namespace {
/// MPI_Init and MPI_Finalize wait for all ranks without a limit, and belong on
/// one thread. So they get one of their own, which can be left behind.
class Session {
public:
  explicit Session(double timeout) : timeout(timeout) {
    std::thread([this] { live(); }).detach();
    on_exit([](int status,
               void *self) { static_cast<Session *>(self)->end(status); },
            this);
  }

  void awaitStart(double seconds) const {
    if (start.wait_for(Seconds(seconds)) == std::future_status::timeout) {
      mpi::noteFailure();
      fail(MoeCommunicationError,
           "MPI_Init_thread failed: not all ranks came "
           "within the timeout of ",
           seconds, " s");
    }
    if (int result = start.get())
      fail(MoeCommunicationError, "MPI_Init_thread gave error ", result);
  }

private:
  void live() {
    const mpi::Library &library = mpi::getLibrary();
    int level = 0;
    int result =
        library.init.unchecked(nullptr, nullptr, mpi::ThreadMultiple, &level);
    if (!result)
      library.setErrorHandler.unchecked(library.world, library.errorsReturn);
    started.set_value(result);
    exiting.get_future().wait();
    if (library.isActive())
      library.finalize.unchecked();
    ended.set_value();
  }

  void end(int status) {
    if (hasFailed || getpid() != process)
      return;
    // Once a failing rank has gone, mpirun ends the others. So it waits only
    // long enough for those with the same error to print it.
    constexpr double grace = 2;
    exiting.set_value();
    ended.get_future().wait_for(
        Seconds(status ? std::min(timeout, grace) : timeout));
  }

  double timeout;
  pid_t process = getpid();
  std::promise<int> started;
  std::shared_future<int> start = started.get_future();
  std::promise<void> exiting, ended;
};
} // namespace

void mpi::start(double timeout) {
  const Library &library = getLibrary();
  static std::mutex mutex;
  // Never freed, since its thread may outlive any destructor.
  static Session *session;
  std::lock_guard lock(mutex);
  int hasStarted = 0;
  library.isInitialized(&hasStarted);
  if (!session && !hasStarted)
    session = new Session(timeout);
  if (session)
    session->awaitStart(timeout);
  if (!library.isActive())
    refuse("MPI has already been finalised");
}
