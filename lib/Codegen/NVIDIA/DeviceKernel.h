// A CUDA kernel, and the module that holds them all.

#ifndef MOE_LIB_CODEGEN_NVIDIA_DEVICEKERNEL_H
#define MOE_LIB_CODEGEN_NVIDIA_DEVICEKERNEL_H

#include "../Kernel.h"
#include "Handover.h"

namespace moe::nvidia {

struct DeviceModule {
  DeviceModule(mlir::ModuleOp host, int sm);

  int sm;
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
  /// The same, but it does nothing if `condition` holds.
  Launch unless(Val condition) const;
  void enqueue(Host &host) const;

  Val kernel, blocks;
  Ptr maps;
  Val mapCount;
  Ptr arguments;
  Val count;
};

/// The host's values for a `MoeAbiTensorMap`. Strides count elements.
struct TensorMap {
  Ptr data;
  Val columns, rows, rowStride;
  int boxRows;
  int64_t matrices = 1;
  std::optional<int64_t> matrixStride;
};

class DeviceKernel : public Kernel {
public:
  DeviceKernel(Host &host, DeviceModule &device, mlir::Operation *stage,
               llvm::StringRef role, int threads);

  /// The block's shared memory, of which the kernel uses at least `bytes`.
  Ptr getSharedMemory(int64_t bytes);

  /// Makes `map` a parameter, and gives the address that copies take.
  Val passMap(const TensorMap &map);

  /// A kernel that does not place this call makes it first of all.
  void awaitEarlierKernels(Handover handover = Handover::BeforeWaiting);
  /// Has the blocks all run at once, so that they may wait for each other.
  void startTogether() { together = true; }

  /// The registers of a multiprocessor must suffice for `residentBlocks`.
  Launch finish(Val blocks, int residentBlocks = 1);

private:
  Val receive(unsigned number) override;

  Ptr storeMaps();

  DeviceModule &device;
  int threads;
  int64_t sharedBytes = 0;
  llvm::SmallVector<TensorMap> maps;
  bool hasWaited = false, together = false;
};

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_DEVICEKERNEL_H
