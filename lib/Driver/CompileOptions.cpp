// Finds the GPU's target, and reads a tuning file.

#include "moe/Driver/CompileOptions.h"

#include "moe-c/Runtime.h"
#include "moe/Codegen/Target.h"

#include "llvm/Support/WithColor.h"

using namespace llvm;
using namespace moe;

std::string moe::resolveTarget(StringRef target, int gpu) {
  if (target != "cuda")
    return target.str();
  int capability = 0;
  moeStatusDestroy(moeGetComputeCapability(gpu, &capability));
  if (capability == 90)
    return "cuda:sm_90a";
  for (; capability > 0; --capability) {
    std::string name = "cuda:sm_" + std::to_string(capability);
    if (!errorToBool(moe::Target::parse(name).takeError()))
      return name;
  }
  return "cuda";
}

Expected<CompileOptions> CompileOptions::get(StringRef target,
                                             StringRef tuningPath, int gpu,
                                             raw_ostream &log) {
  CompileOptions options{resolveTarget(target, gpu)};
  if (tuningPath.empty())
    return options;
  if (Error error = Tuning::read(tuningPath).moveInto(options.tuning))
    return error;
  if (any_of(options.tuning.choices, [](const PlanChoice &choice) {
        return isEmulator(choice.device);
      }))
    WithColor::warning(log)
        << "'" << tuningPath
        << "' has choices from an emulator, which say nothing "
           "about a GPU\n";
  return options;
}
