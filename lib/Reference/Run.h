// Compiles a program's reference lowering in this process, and calls it.

#ifndef MOE_LIB_REFERENCE_RUN_H
#define MOE_LIB_REFERENCE_RUN_H

#include "Lower.h"

#include "moe/Reference/Reference.h"

namespace moe {

/// Fails unless `tensors` are dense host tensors of `types`. Errors call each
/// by `role` and its number.
llvm::Error expectTypes(llvm::StringRef role, llvm::ArrayRef<DLTensor> tensors,
                        mlir::TypeRange types);

llvm::Expected<std::vector<HostTensor>> run(Program program,
                                            llvm::ArrayRef<DLTensor> arguments);

inline llvm::ArrayRef<int64_t> getShape(const DLTensor &tensor) {
  return {tensor.shape, size_t(tensor.ndim)};
}

inline std::byte *getData(const DLTensor &tensor) {
  return static_cast<std::byte *>(tensor.data) + tensor.byte_offset;
}

} // namespace moe

#endif // MOE_LIB_REFERENCE_RUN_H
