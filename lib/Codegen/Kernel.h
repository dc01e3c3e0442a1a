// A kernel that is being generated, and its access to a function's tensors.

#ifndef MOE_LIB_CODEGEN_KERNEL_H
#define MOE_LIB_CODEGEN_KERNEL_H

#include "Host.h"

namespace moe {

/// A tensor as a kernel sees it: strided memory, or one constant.
struct TensorRef {
  /// The address of an element. Indices that are left out are 0.
  Ptr at(llvm::ArrayRef<Val> indices) const;

  /// Reads `lanes` elements along the axes in `laneAxes`, a bit for each. With
  /// no such axis it gives a scalar. Those indices are multiples of `lanes`.
  Val load(llvm::ArrayRef<Val> indices, unsigned laneAxes = 0,
           int lanes = 1) const;
  /// Writes the lanes of `value` along the last axis, which is dense.
  void store(llvm::ArrayRef<Val> indices, Val value) const;

  /// The alignment in bytes of each run of `lanes` along the last axis.
  int64_t getAlignment(int64_t lanes) const;

  Ptr data;
  llvm::ArrayRef<int64_t> shape;
  /// In elements. The first is what it would be in a dense argument.
  llvm::SmallVector<int64_t> strides;
  Val rowStride;
  int64_t alignment = 1; ///< Of `data`, in bytes.
  std::optional<Val> splat;
};

class Kernel {
public:
  virtual ~Kernel() = default;

  /// Makes a value of the host known to the kernel, as an i64.
  Val pass(Val hostValue);
  Ptr pass(Ptr hostPointer);

  Val getRows(mlir::Value tensor);
  TensorRef getTensor(mlir::Value tensor);
  /// Places a value of a row stage's region in a result of that stage.
  void bindToResult(mlir::Value root, mlir::Value result);
  /// Places such a value in `memory`, which holds only the current row.
  void bindToRow(mlir::Value root, Ptr memory);

  /// Reports a fault in the caller's data.
  void raise(MoeAbiFaultKind kind, Val value);
  /// `count`, or 0 and a fault if a group cannot have that many of the rows
  /// that are `left`.
  Val checkCount(Val count, Val left);

  Host &host;
  KernelBuilder kb;

protected:
  /// How a target's kernels see memory.
  struct Memory {
    int integerBits;
    unsigned addressSpace;
    int64_t alignment; ///< Of every tensor, in bytes.
  };

  /// The kernel is named for its stage, its `role` in it, and a number.
  Kernel(Host &host, mlir::ModuleOp module, mlir::Operation *stage,
         llvm::StringRef role, llvm::ArrayRef<mlir::Type> parameters,
         Memory memory);

  /// Gives what the host passes as argument `number`.
  virtual Val receive(unsigned number) = 0;

  /// Stores the arguments in an array on the host's stack.
  Ptr storeArguments();
  int64_t getNumArguments() const { return int64_t(arguments.size()); }

private:
  struct Root {
    Ptr data;
    std::optional<Val> rowStride;
  };
  Root getRoot(mlir::Value root);
  Ptr defineConstant(mlir::DenseElementsAttr elements);
  /// Emits values that stay valid wherever the kernel has got to.
  template <typename Emit>
  auto atEntry(Emit emit);

  Memory memory;
  Vals arguments;
  mlir::Operation *prologueEnd = nullptr;
  llvm::DenseMap<mlir::Value, Root> roots;
  llvm::DenseMap<int64_t, Val> argumentRows;
};

} // namespace moe

#endif // MOE_LIB_CODEGEN_KERNEL_H
