// A kernel that the runtime's parallel loop runs.

#ifndef MOE_LIB_CODEGEN_CPU_TASK_H
#define MOE_LIB_CODEGEN_CPU_TASK_H

#include "../Kernel.h"

namespace moe::cpu {

/// What all threads together may use beyond a share of a stage's own tensors.
constexpr int64_t scratchBudget = 24 << 20;

/// Some of one expert's rows. The host lists them, each as three i32.
struct RowBlock {
  static constexpr int64_t bytes = 12;
  static RowBlock load(Ptr list, Val number);
  void store(Ptr list, Val number) const;

  Val expert, firstRow, rows;
};

/// Generates a `MoeAbiTask`.
class Task : public Kernel {
public:
  Task(Host &host, mlir::Operation *stage, llvm::StringRef role = "");

  Val getThread() { return kb.parameter(1); }

  /// Takes items until none is left, carrying values from one to the next.
  void forEachItem(llvm::ArrayRef<Val> initial,
                   llvm::function_ref<Vals(Val, Vals)> body);

  /// Ends the task, and makes the host run it.
  void launch(Val items);

  /// Makes `body` the whole task, which the host runs on one thread.
  void once(llvm::function_ref<void()> body);

  /// The same, and hands the host the `count` integers that `body` gives.
  Vals compute(int count, llvm::function_ref<Vals()> body);

  /// Goes through the groups of `rows`, carrying values from one to the next.
  /// Without `counts` all rows are one group. Gives the last values, and then
  /// the number of live rows.
  Vals forEachGroup(mlir::Value counts, Val rows, llvm::ArrayRef<Val> initial,
                    llvm::function_ref<Vals(const RowBlock &, Vals)> body);

private:
  Val receive(unsigned number) override;
};

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_TASK_H
