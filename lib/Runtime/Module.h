// A loaded module.

#ifndef MOE_RUNTIME_MODULE_H
#define MOE_RUNTIME_MODULE_H

#include "CudaProgram.h"
#include "Function.h"
#include "Image.h"

#include <deque>
#include <map>
#include <mutex>

struct MoeModule {
  explicit MoeModule(std::string_view bytes);

  const MoeModuleInfo &getInfo() const { return info; }
  const moe::runtime::Manifest &getManifest() const { return manifest; }
  const moe::runtime::Image &getImage() const { return image; }

  const MoeFunction &getFunction(size_t index) const {
    return functions[index];
  }
  /// A null `name` stands for the only function.
  const MoeFunction &findFunction(const char *name) const;

  /// Returns the kernels on `device`, which are loaded on first use, or null
  /// for the CPU.
  const moe::runtime::CudaProgram *prepare(DLDevice device) const;

private:
  moe::runtime::Manifest manifest;
  moe::runtime::Image image;
  std::deque<MoeFunction> functions;
  std::vector<const MoeFunction *> functionList;
  MoeModuleInfo info;

  mutable std::mutex programsMutex;
  mutable std::map<int, moe::runtime::CudaProgram> programs;
};

#endif // MOE_RUNTIME_MODULE_H
