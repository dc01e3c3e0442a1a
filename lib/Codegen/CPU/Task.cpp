// Connects a kernel to the runtime's parallel loop.

#include "Task.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

Task::Task(Host &host, Operation *stage, StringRef role)
    : Kernel(host, host.kb.getModule(), stage, role,
             {host.kb.getPointerType(), host.kb.getI64Type(),
              host.kb.getPointerType(), host.kb.getPointerType()},
             {.integerBits = 64, .addressSpace = 0, .alignment = 1}) {}

Val Task::receive(unsigned number) {
  return (Ptr{kb.parameter(0), kb.getI64Type()} + number).load();
}

void Task::forEachItem(ArrayRef<Val> initial,
                       function_ref<Vals(Val, Vals)> body) {
  auto withNextItem = [&](Vals values) {
    values.append(kb.call(kb.parameter(3), kb.getI64Type(), kb.parameter(2)));
    return values;
  };
  kb.loopWhile(
      withNextItem(Vals(initial)),
      [](const Vals &values) { return values.back() >= 0; },
      [&](Vals values) {
        Val item = values.pop_back_val();
        return withNextItem(body(item, values));
      });
}

void Task::launch(Val items) {
  kb.finish();
  kb.makeInternal();
  host.callRuntime("moe_parallel_for", offsetof(MoeAbiCall, parallelFor),
                   {items, host.kb.make<LLVM::AddressOfOp>(kb.getFunction()),
                    storeArguments().address});
}

void Task::once(function_ref<void()> body) {
  forEachItem({}, [&](Val, const Vals &) {
    body();
    return Vals();
  });
  launch(1);
}
