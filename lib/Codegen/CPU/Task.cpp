// Connects a kernel to the runtime's parallel loop.

#include "Task.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

static Ptr getField(Ptr list, Val number, int field) {
  Type i32 = list.address.getBuilder().getI32Type();
  return list.plusBytes(number * RowBlock::bytes).as(i32) + field;
}

RowBlock RowBlock::load(Ptr list, Val number) {
  auto field = [&](int i) {
    return list.address.getBuilder().i64(getField(list, number, i).load());
  };
  return {field(0), field(1), field(2)};
}

void RowBlock::store(Ptr list, Val number) const {
  getField(list, number, 0).store(expert);
  getField(list, number, 1).store(firstRow);
  getField(list, number, 2).store(rows);
}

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

Vals Task::forEachGroup(Value counts, Val rows, ArrayRef<Val> initial,
                        function_ref<Vals(const RowBlock &, Vals)> body) {
  int64_t experts = counts ? getTensor(counts).shape[0] : 1;
  Vals values(initial);
  values.push_back(0);
  return kb.loop(experts, values, [&](Val expert, Vals before) {
    Val start = before.pop_back_val(), count = rows - start;
    if (counts)
      count = checkCount(kb.i64(getTensor(counts).load(expert)), count);
    Vals after = body({expert, start, count}, before);
    after.push_back(start + count);
    return after;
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

Vals Task::compute(int count, function_ref<Vals()> body) {
  Ptr results = host.kb.allocate(host.kb.getI64Type(), count);
  once([&] {
    Ptr out = pass(results);
    for (auto [number, value] : llvm::enumerate(body()))
      (out + number).store(value);
  });
  return llvm::map_to_vector(llvm::seq(count),
                             [&](int i) { return (results + i).load(); });
}
