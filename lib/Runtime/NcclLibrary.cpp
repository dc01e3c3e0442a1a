// Opens libnccl and words its errors.

#include "NcclLibrary.h"

#include <dlfcn.h>

using namespace moe::runtime;

/// In earlier ones, a non-blocking group stays in its thread's state after it
/// has ended, which breaks other communicators and other threads.
constexpr int leastVersion = 22600;

template <typename Function>
static void resolve(void *library, const char *symbol, Function *&function) {
  function = reinterpret_cast<Function *>(dlsym(library, symbol));
  if (!function)
    fail(MoeUnsupported, "libnccl.so.2 has no ", symbol);
}

static nccl::Library openLibrary() {
  // The loader answers a soname with a library that the process already has,
  // such as PyTorch's. It is never closed, since NCCL has threads of its own.
  void *opened = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (!opened)
    fail(MoeUnsupported, "ranks on CUDA need NCCL, which is missing (",
         dlerror(), "); add its folder to LD_LIBRARY_PATH");
  nccl::Result (*getVersion)(int *);
  resolve(opened, "ncclGetVersion", getVersion);
  int version = 0;
  if (getVersion(&version) != nccl::Success || version < leastVersion)
    fail(MoeUnsupported, "NCCL is too old: its version is ", version,
         ", but must be at least ", leastVersion);
  nccl::Library library{};
#define MOE_RESOLVE(member, symbol, ...)                                       \
  resolve(opened, #symbol, library.member);
  MOE_NCCL_FUNCTIONS(MOE_RESOLVE)
#undef MOE_RESOLVE
  return library;
}

const nccl::Library &nccl::getLibrary() {
  static const Library library = openLibrary();
  return library;
}

void nccl::check(Result result, std::string_view work) {
  if (result == Success || result == InProgress)
    return;
  std::string_view details = getLibrary().getLastError(nullptr);
  fail(MoeCommunicationError, work,
       " failed in NCCL: ", getLibrary().getErrorString(result),
       details.empty() ? "" : ": ", details);
}
