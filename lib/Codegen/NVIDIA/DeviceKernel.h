// A CUDA kernel, and the module that holds them all.

#ifndef MOE_LIB_CODEGEN_NVIDIA_DEVICEKERNEL_H
#define MOE_LIB_CODEGEN_NVIDIA_DEVICEKERNEL_H

#include "../Kernel.h"

namespace moe::nvidia {

struct DeviceModule {
  explicit DeviceModule(mlir::ModuleOp host);

  mlir::ModuleOp module;
  mlir::LLVM::GlobalOp sharedMemory;
  /// The manifest's entries.
  llvm::json::Array kernels;
};

/// A kernel with its arguments ready, which the host may launch.
struct Launch {
  /// One of two launches, chosen at run time.
  static Launch choose(Val condition, const Launch &ifTrue,
                       const Launch &ifFalse);
  void enqueue(Host &host) const;

  Val kernel, blocks;
  Ptr arguments;
  Val count;
};

class DeviceKernel : public Kernel {
public:
  DeviceKernel(Host &host, DeviceModule &device, mlir::Operation *stage,
               llvm::StringRef role, int threads);

  /// The block's shared memory, of which the kernel uses at least `bytes`.
  Ptr getSharedMemory(int64_t bytes);

  Launch finish(Val blocks);

private:
  Val receive(unsigned number) override;

  DeviceModule &device;
  int threads;
  int64_t sharedBytes = 0;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_DEVICEKERNEL_H
