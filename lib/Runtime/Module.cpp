// Loads a module, and its kernels on each GPU that it runs on.

#include "Module.h"
#include "CPUFeatures.h"
#include "Tensors.h"

using namespace moe::runtime;

static Manifest readRunnableManifest(std::string_view bytes) {
  Manifest manifest = Manifest::parse(findManifest(bytes));
  requireCPUFeatures(manifest.features);
  return manifest;
}

MoeModule::MoeModule(std::string_view bytes)
    : manifest(readRunnableManifest(bytes)), image(bytes) {
  for (size_t i = 0; i < manifest.functions.size(); ++i)
    functionList.push_back(&functions.emplace_back(*this, i));
  info = {manifest.deviceType,
          manifest.target.c_str(),
          image.find<const char>("moe_source"),
          functionList.size(),
          functionList.data(),
          manifest.grid};
}

const MoeFunction &MoeModule::findFunction(const char *name) const {
  if (!name && functions.size() == 1)
    return functions.front();
  std::string names;
  for (const MoeFunction &function : functions) {
    std::string_view candidate = function.getInfo().name;
    if (name && candidate == name)
      return function;
    names += concat(names.empty() ? "'" : ", '", candidate, "'");
  }
  if (functions.empty())
    refuse("the module has no functions");
  if (!name)
    refuse("the module has several functions, so name one of ", names);
  refuse("the module has no function '", name, "', only ", names);
}

const CudaProgram *MoeModule::prepare(DLDevice device) const {
  if (device.device_type != manifest.deviceType)
    refuse("a module for ", manifest.target, " cannot run on ",
           describe(device));
  if (device.device_type == kDLCPU)
    return nullptr;
  std::lock_guard lock(programsMutex);
  auto found = programs.find(device.device_id);
  if (found == programs.end())
    found =
        programs
            .try_emplace(device.device_id, CudaDevice::get(device.device_id),
                         manifest, image.find<const char>("moe_ptx"))
            .first;
  return &found->second;
}
