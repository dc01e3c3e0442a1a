// The threads that share a row of a row stage, and how they divide it.

#ifndef MOE_LIB_CODEGEN_TEAM_H
#define MOE_LIB_CODEGEN_TEAM_H

#include "KernelBuilder.h"

namespace moe {

using Combiner = llvm::function_ref<Val(Val, Val)>;

/// One thread on a CPU, and a warp or more on a GPU.
struct Team {
  virtual ~Team() = default;
  /// Combines a scalar from each of the first `count` threads, and gives those
  /// the result. The others hold the neutral value.
  virtual Val reduceFirst(int count, Val value, Combiner combine) const {
    return value;
  }
  /// Gives each thread the sum of their scalars.
  virtual Val sum(Val value) const { return value; }
  /// Gives each thread the greatest of their scalars, or NaN if one is.
  virtual Val maximum(Val value) const { return value; }
  /// Makes what each thread has stored visible to the others.
  virtual void synchronize() const {}

  int threads = 1;
  Val thread = 0;
  /// The most elements that a thread takes at once.
  int lanes = 1;
};

/// Turns the bits of an f32 into an i32 that sorts as it does, and back.
inline Val flipNegative(Val bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

/// A range of indices cut into chunks, and the chunks dealt to a team.
class Chunks {
public:
  /// Handles `lanes` neighbouring indices from `first`, and updates some
  /// values.
  using Body = llvm::function_ref<Vals(Val first, int lanes, Vals carried)>;

  Chunks(const Team &team, int64_t size, bool vectorize);

  void forEach(KernelBuilder &kb, Body body) const;
  /// Reduces this thread's chunks to a scalar. `body` folds a chunk into a
  /// value with the chunk's lanes.
  Val reduce(KernelBuilder &kb, Val neutral, Combiner combine, Body body) const;

  /// The threads that have a chunk.
  int countThreads() const {
    return int(std::min<int64_t>(team.threads, end / lanes));
  }

private:
  Vals forWholeChunks(KernelBuilder &kb, llvm::ArrayRef<Val> initial,
                      Body body) const;

  const Team &team;
  int lanes = 1, tail;
  int64_t end; ///< Of the whole chunks.
};

} // namespace moe

#endif // MOE_LIB_CODEGEN_TEAM_H
