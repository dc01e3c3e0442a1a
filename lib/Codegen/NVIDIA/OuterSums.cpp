// Adds `onto` and the parts, in whole runs of each row.

#include "OuterSums.h"
#include "Instructions.h"

#include <numeric>

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

Vals nvidia::getOuterIndices(const OuterPlan &plan, Val expert, Val row,
                             Val column) {
  return plan.op.getCounts() ? Vals{expert, row, column} : Vals{row, column};
}

OuterSums::OuterSums(Kernel &kernel, const OuterPlan &plan)
    : kernel(kernel), kb(kernel.kb), plan(plan),
      lanes(int(std::gcd(plan.width, 4))),
      parts(kb.i32(kernel.pass(plan.countParts(kernel.host)))) {
  if (plan.mostParts > 1)
    partialSums = kernel.pass(plan.getPartialSums(kernel.host));
}

Ptr OuterSums::locatePartial(Val part, const Run &run) const {
  Val matrix = kb.i64(part) * plan.experts + run.expert;
  return partialSums +
         ((matrix * plan.height + run.row) * plan.width + run.column);
}

void OuterSums::finish(ArrayRef<Run> runs) const {
  auto locate = [&](const Run &run) {
    return getOuterIndices(plan, run.expert, run.row, run.column);
  };
  // All the loads come first: the result may be the same memory, so that none
  // could pass a store.
  Vals earlier;
  if (Value tensor = plan.op.getOnto()) {
    TensorRef onto = kernel.getTensor(tensor);
    unsigned lastAxis = 1U << (onto.shape.size() - 1);
    Type type = kb.withLanes(onto.data.element, lanes);
    for (const Run &run : runs)
      earlier.append(kb.choose(
          run.isInside,
          [&] { return Vals{onto.load(locate(run), lastAxis, lanes)}; },
          [&] { return Vals{kb.constant(type, 0)}; }));
  }
  TensorRef result = kernel.getTensor(plan.op.getResult());
  for (auto [i, run] : llvm::enumerate(runs))
    kb.when(run.isInside, [&] {
      result.store(locate(run),
                   earlier.empty() ? run.sums : kb.f32(earlier[i]) + run.sums);
    });
}

void OuterSums::write(const SharedTile &staged, const OuterTile &place,
                      Val thread, int threads) const {
  int runsInRow = staged.columns / lanes, all = staged.rows * runsInRow;
  int batch = std::clamp(all / threads, 1, 8);
  int64_t alignment = int64_t(lanes) * 4;
  kb.forEach({thread, all, batch * threads}, [&](Val first) {
    SmallVector<Run> runs;
    for (int i = 0; i < batch; ++i) {
      Val number = first + i * threads;
      Val r = number / runsInRow, c = number % runsInRow * lanes;
      Val row = place.top + r, column = place.left + c;
      runs.push_back({place.terms.expert, row, column,
                      (row < plan.height) & (column < plan.width),
                      staged.at(r, c).load(lanes, alignment)});
    }
    auto keepPartials = [&] {
      for (const Run &run : runs)
        kb.when(run.isInside, [&] {
          locatePartial(place.part, run).store(run.sums, alignment);
        });
    };
    kb.when(parts > 1, keepPartials, [&] { finish(runs); });
  });
}

Launch OuterSums::generateTotal(Host &host, DeviceModule &device,
                                const OuterPlan &plan) {
  constexpr int threads = 128;
  DeviceKernel kernel(host, device, plan.op, "total", threads);
  KernelBuilder &kb = kernel.kb;
  OuterSums sums(kernel, plan);
  int lanes = sums.lanes;
  Val first = (getBlockIndex(kb) * threads + getThreadIndex(kb)) * lanes;
  kb.when(first < plan.countElements(), [&] {
    Val row = first / plan.width;
    Run run{row / plan.height, row % plan.height, first % plan.width, 1};
    auto addPart = [&](Val part, const Vals &total) {
      Ptr partial = sums.locatePartial(part, run);
      return Vals{total[0] + partial.load(lanes, int64_t(lanes) * 4)};
    };
    run.sums = kb.loop(sums.parts, kb.splat(kb.f32(0), lanes), addPart)[0];
    sums.finish(run);
  });
  return kernel.finish(ceilDiv(plan.countElements(), threads * lanes))
      .unless(equal(plan.countParts(host), 1));
}
