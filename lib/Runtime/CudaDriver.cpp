// Opens libcuda and words its errors.

#include "CudaDriver.h"

#include <dlfcn.h>

using namespace moe::runtime;

template <typename... Parameters>
static void resolve(void *library, cuda::Entry<Parameters...> &entry) {
  entry.unchecked =
      reinterpret_cast<decltype(entry.unchecked)>(dlsym(library, entry.symbol));
}

static cuda::Driver openDriver() {
  // It is never closed, since the driver has threads of its own.
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail(MoeUnsupported, "CUDA needs the NVIDIA driver, which is missing (",
         dlerror(), ")");
  cuda::Driver driver;
#define MOE_RESOLVE(member, ...) resolve(library, driver.member);
  MOE_CUDA_FUNCTIONS(MOE_RESOLVE)
  MOE_CUDA_OPTIONAL_FUNCTIONS(MOE_RESOLVE)
#undef MOE_RESOLVE
#define MOE_REQUIRE(member, ...) driver.member.require();
  MOE_CUDA_FUNCTIONS(MOE_REQUIRE)
#undef MOE_REQUIRE
  return driver;
}

const cuda::Driver &cuda::getDriver() {
  static const Driver driver = openDriver();
  return driver;
}

void cuda::failWith(Result result, std::string_view call,
                    std::string_view details) {
  if (result == ErrorNoDevice)
    fail(MoeUnsupported, "CUDA needs a GPU, but the NVIDIA driver finds none");
  const char *name = nullptr, *meaning = nullptr;
  getDriver().getErrorName.unchecked(result, &name);
  getDriver().getErrorString.unchecked(result, &meaning);
  fail(result == ErrorOutOfMemory ? MoeOutOfMemory : MoeDeviceError, call,
       " failed with ", name ? name : concat("error ", result),
       meaning ? concat(" (", meaning, ")") : "", details.empty() ? "" : ": ",
       details);
}
