// A kernel that the runtime's parallel loop runs.

#ifndef MOE_LIB_CODEGEN_CPU_TASK_H
#define MOE_LIB_CODEGEN_CPU_TASK_H

#include "../Kernel.h"

namespace moe::cpu {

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

private:
  Val receive(unsigned number) override;
};

} // namespace moe::cpu

#endif // MOE_LIB_CODEGEN_CPU_TASK_H
