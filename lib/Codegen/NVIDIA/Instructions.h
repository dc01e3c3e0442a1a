// The PTX instructions that kernels use, with their operands' layouts.

#ifndef MOE_LIB_CODEGEN_NVIDIA_INSTRUCTIONS_H
#define MOE_LIB_CODEGEN_NVIDIA_INSTRUCTIONS_H

#include "../RowStage.h"

namespace moe::nvidia {

inline constexpr int warpSize = 32;
inline constexpr unsigned globalMemory = 1, sharedMemory = 3;

Val getThreadIndex(KernelBuilder &kb);
Val getBlockIndex(KernelBuilder &kb);
Val getBlockCount(KernelBuilder &kb);
/// The warp's place in its block, in a form that ptxas knows to be the same for
/// all its threads.
Val getWarpIndex(KernelBuilder &kb);
void synchronizeBlock(KernelBuilder &kb);
/// Stops ptxas from moving loads down past this point, which it does where
/// registers are short. Any of a warp's threads may call it.
void keepLoadsAbove(KernelBuilder &kb);

/// For what has no `nvvm` op. It is never moved or dropped.
Vals inlinePtx(KernelBuilder &kb, llvm::StringRef text,
               llvm::StringRef constraints, llvm::ArrayRef<Val> operands,
               mlir::Type result = nullptr);
/// Copies of f32 or i32 values that LLVM makes here, and knows nothing about.
Vals pin(llvm::ArrayRef<Val> words);

/// One warp, all of whose threads make each call together.
class Warp : public Team {
public:
  explicit Warp(KernelBuilder &kb);

  Val reduceFirst(int count, Val value, Combiner combine) const override;
  Val maximum(Val value) const override;
  void synchronize() const override;
  Val reduce(Val value, Combiner combine) const {
    return reduceFirst(warpSize, value, combine);
  }
  Val sum(Val value) const override;
  /// The `value` of the thread whose number differs in the bits of `mask`.
  Val exchange(Val value, int mask) const;
  /// The sum of `value` over the threads before this one.
  Val sumBefore(Val value) const;
  /// Bit i is the `condition` of thread i.
  Val ballot(Val condition) const;
  /// Bit i tells whether thread i has the same i32 as this one.
  Val match(Val value) const;
  /// How many of the threads in a mask come before this one.
  Val countBefore(Val mask) const;
  /// Whether none of them comes after it.
  Val isLast(Val mask) const;

private:
  KernelBuilder &kb;
};

/// Adds 1 to an i32 that other threads may be adding to, and gives what it
/// held. It orders nothing.
Val incrementAtomically(Ptr counter);

/// Starts to bring global memory into L2, which is safe even if another kernel
/// is still writing there. LLVM has it from sm_90 on.
void prefetch(Ptr from);

/// Starts a copy of 4, 8 or 16 aligned bytes from global to shared memory. If
/// it is not `valid`, nothing is read and the bytes become zero.
void copyAsync(Ptr to, Ptr from, int bytes, Val valid);
/// Closes a group of this thread's copies.
void commitCopies(KernelBuilder &kb);
/// Waits until at most `pending` of this thread's groups are in flight.
void awaitCopies(KernelBuilder &kb, int pending);

/// Loads four 8 x 8 matrices of 16-bit values. Thread 8j + r gives the address
/// of row r of matrix j. Word j of thread t holds row t / 4 of matrix j,
/// columns 2(t % 4) and the next; if `transposed`, rows and columns change
/// places.
Vals loadMatrices(Ptr row, bool transposed);

/// `sums` + a·b for `a` [16, 16] and `b` [16, 8] of `element`. With g = t / 4
/// and q = 2(t % 4), the words of thread t are, as (row, first of two columns):
///   a: (g, q), (g + 8, q), (g, q + 8), (g + 8, q + 8)
///   b, transposed: (g, q), (g, q + 8)
/// and its four sums are (g, q), (g, q + 1), (g + 8, q), (g + 8, q + 1).
Vals multiplyMatrices(mlir::Type element, llvm::ArrayRef<Val> a,
                      llvm::ArrayRef<Val> b, llvm::ArrayRef<Val> sums);

} // namespace moe::nvidia

#endif // MOE_LIB_CODEGEN_NVIDIA_INSTRUCTIONS_H
