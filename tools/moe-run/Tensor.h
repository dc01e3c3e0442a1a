// Tensors on a device, and other owners of what the runtime's C API gives.

#ifndef MOE_TOOLS_RUN_TENSOR_H
#define MOE_TOOLS_RUN_TENSOR_H

#include "moe-c/Runtime.h"
#include "moe/Checkpoint/DType.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/Error.h"

namespace moe {

inline constexpr DLDevice hostDevice{kDLCPU, 0};

using Shape = llvm::SmallVector<int64_t, 4>;

/// Takes over `status`.
llvm::Error toError(MoeStatus status);

/// Both take only the types that a module's tensors can have.
DType toDType(DLDataType dtype);
DLDataType toDLPack(DType dtype);

/// A dense tensor, which has no data until it is allocated.
class Tensor {
public:
  Tensor(DLDevice device, DType dtype, llvm::ArrayRef<int64_t> shape)
      : dtype(dtype), shape(shape), data(nullptr, Free{device}) {}

  DLDevice getDevice() const { return data.get_deleter().device; }
  DType getDType() const { return dtype; }
  llvm::ArrayRef<int64_t> getShape() const { return shape; }
  char *getData() const { return data.get(); }
  bool isOnHost() const { return getDevice().device_type == kDLCPU; }
  /// Saturates, so a size that overflows is merely too large to allocate.
  uint64_t getNumBytes() const;
  llvm::StringRef getBytes() const { return {getData(), getNumBytes()}; }
  /// Valid until this tensor moves.
  DLTensor view() const;

  llvm::Error allocate();
  /// Sets every byte to 0xFF, which is NaN as a float and -1 as an integer.
  llvm::Error poison();
  /// Returns a copy in host memory.
  llvm::Expected<Tensor> download() const;

private:
  struct Free {
    void operator()(char *data) const;
    DLDevice device;
  };

  DType dtype;
  Shape shape;
  std::unique_ptr<char, Free> data;
};

using Tensors = std::vector<Tensor>;

std::vector<DLTensor> getViews(llvm::ArrayRef<Tensor> tensors);

uint64_t countBytes(llvm::ArrayRef<Tensor *> tensors);

/// Fails if the `bytes` of so many `ranks` are more than `device` has. Linux
/// would promise the memory, and kill the process when it is touched.
llvm::Error checkFits(uint64_t bytes, DLDevice device, uint64_t available,
                      int ranks = 1);

/// Allocates tensors of one device, or none of them if they cannot all fit.
llvm::Error allocateAll(llvm::ArrayRef<Tensor *> tensors);

} // namespace moe

#endif // MOE_TOOLS_RUN_TENSOR_H
