// One rank's call of a function of RanksModule.c.

#ifndef MOE_TEST_RUNTIME_RANKCALL_H
#define MOE_TEST_RUNTIME_RANKCALL_H

#include "Inputs/RanksModule.h"
#include "Support.h"
#include "moe-c/Communicator.h"

#include <functional>
#include <numeric>

namespace moe::test {

using Values = std::vector<int32_t>;

inline Values countFrom(int32_t first, size_t size) {
  Values values(size);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class RankCall : Hook {
public:
  RankCall(MoeCommunicator *communicator, const char *name,
           const std::string &bytes = readModule())
      : Hook{runAction}, communicator(communicator) {
    EXPECT_EQ(take(loaded.load(bytes, name)).second, "");
  }

  /// Gives x a value for each of the counts, which are for pairs of ranks, and
  /// returns what "visit" should make of them.
  Values route(Values newCounts) {
    counts = std::move(newCounts);
    int rank = moeCommunicatorGetInfo(communicator)->rank;
    x = countFrom(100 * rank, std::reduce(counts.begin(), counts.end()));
    Values expected = x;
    size_t toFirst =
        std::reduce(counts.begin(), counts.begin() + std::ssize(counts) / 2);
    for (size_t i = 0; i < x.size(); ++i)
      expected[i] += 1000 * ((rank & ~1) + (i < toFirst ? 1 : 2));
    return expected;
  }

  /// Valid until the next.
  const MoeCall *prepare() {
    const MoeFunctionInfo &info = *moeFunctionGetInfo(loaded.function);
    y.assign(x.size(), -1);
    guests.assign(std::max<int64_t>(receiveRows, 0), -1);
    size_t count = 0;
    auto add = [&](void *data, size_t size, DLDataType dtype) {
      sizes[count] = int64_t(size);
      tensors[count] = {data, {kDLCPU, 0}, 1, dtype, &sizes[count]};
      ++count;
    };
    add(static_cast<void *>(&hook), 1, {kDLInt, 64, 1});
    add(x.data(), x.size(), xType);
    if (info.numArguments == 3)
      add(counts.data(), counts.size(), i32);
    add(y.data(), y.size(), i32);
    add(guests.data(), guests.size(), i32);
    call = {.arguments = tensors,
            .numArguments = info.numArguments,
            .results = tensors + info.numArguments,
            .numResults = info.numResults,
            .workspace = workspace,
            .workspaceBytes = workspaceBytes,
            .threads = 1,
            .communicator = communicator,
            .receiveRows = receiveRows};
    return &call;
  }

  MoeStatus run() { return moeFunctionRun(loaded.function, prepare()); }

  /// Has later calls do `work` in place of a kernel.
  void at(Moment when, std::function<void(MoeAbiCall &)> work) {
    moment = when;
    action = std::move(work);
  }

  LoadedModule loaded;
  MoeCommunicator *communicator;
  Values x, counts, y, guests;
  DLDataType xType = i32;
  int64_t receiveRows = 64;
  size_t workspaceBytes = sizeof(workspace);

private:
  static void runAction(const Hook *hook, MoeAbiCall *call, Moment now) {
    const auto &self = *static_cast<const RankCall *>(hook);
    if (self.action && now == self.moment)
      self.action(*call);
  }

  Hook *hook = this;
  Moment moment = AtStart;
  std::function<void(MoeAbiCall &)> action;
  int64_t sizes[5];
  DLTensor tensors[5];
  MoeCall call;
  alignas(MOE_BUFFER_ALIGNMENT) char workspace[4096];
};

} // namespace moe::test

#endif // MOE_TEST_RUNTIME_RANKCALL_H
