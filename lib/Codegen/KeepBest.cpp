// Keeps each expert's best rows, without sorting them. A team finds the least
// rank to keep a bit at a time, with one count of the expert's rows for each.

#include "Balancing.h"
#include "Kernel.h"
#include "Ranks.h"

using namespace mlir;
using namespace moe;

namespace {
class KeepBestEmitter {
public:
  KeepBestEmitter(Kernel &kernel, const Team &team, KeepBestOp op)
      : kernel(kernel), kb(kernel.kb), team(team), op(op),
        keys(kernel.getTensor(op.getKeys())),
        counts(kernel.getTensor(op.getCounts())),
        kept(kernel.getTensor(op.getKept())) {
    keys.alignment = sizeof(float); // A group may start at any row.
  }

  /// The dead rows are the group after the last expert's, and keep none.
  void emit(Val group) {
    int64_t experts = counts.shape[0];
    Val rows = kernel.getRows(op.getKeys()), isDead = equal(group, experts);
    start = min(sumCountsBefore(group), rows);
    size = kb.choose(
        isDead, [&] { return Vals{rows - start}; },
        [&] {
          Val count = kernel.checkCount(counts.load(group), rows - start);
          return Vals{kb.i64(count)};
        })[0];
    Val least = kb.choose(
        isDead, [&] { return Vals{kb.i64(INT64_MAX)}; },
        [&] { return Vals{findLeastKept()}; })[0];
    kb.forEach({team.thread, size, team.threads}, [&](Val place) {
      kept.store(start + place, loadRanks(place, 1) >= least);
    });
  }

private:
  Val sumCountsBefore(Val group) {
    return team.sum(kb.loop({team.thread, group, team.threads}, kb.i64(0),
                            [&](Val expert, const Vals &sum) {
                              return Vals{sum[0] + max(counts.load(expert), 0)};
                            })[0]);
  }

  Val loadRanks(Val first, int lanes) {
    return getRanks(kb.splat(keys.load(start + first, 0b1, lanes), lanes),
                    first);
  }

  Val countAtLeast(Val rank) {
    auto count = [&](Val from, Val to, int lanes) {
      Val partial = kb.loop(
          {from + team.thread * lanes, to, team.threads * lanes},
          kb.splat(kb.i32(0), lanes), [&](Val first, const Vals &sum) {
            return Vals{sum[0] + kb.i32(loadRanks(first, lanes) >= rank)};
          })[0];
      return kb.reduceLanes(partial, std::plus<Val>());
    };
    Val tail = size - size % team.lanes, own = count(0, tail, team.lanes);
    return team.sum(own + count(tail, size, 1));
  }

  /// Raises a bound while it leaves enough rows. As ranks never tie, it comes
  /// to leave just the capacity, and mostly long before the last bit.
  Val findLeastKept() {
    Val capacity = max(kernel.getTensor(op.getCapacity()).load({}), 0);
    enum { Bound, Left, Bit };
    return kb.loopWhile(
        {kb.i64(INT64_MIN), kb.i32(size), kb.i64(63)},
        [&](const Vals &state) { return state[Left] > capacity; },
        [&](const Vals &state) {
          Val higher = state[Bound] + (kb.i64(1) << state[Bit]);
          Val left = countAtLeast(higher), suffices = left >= capacity;
          return Vals{select(suffices, higher, state[Bound]),
                      select(suffices, left, state[Left]), state[Bit] - 1};
        })[Bound];
  }

  Kernel &kernel;
  KernelBuilder &kb;
  const Team &team;
  KeepBestOp op;
  TensorRef keys, counts, kept;
  Val start, size; ///< Of the group's rows.
};
} // namespace

void moe::runKeepBest(Host &host, Backend &backend, KeepBestOp op) {
  int64_t groups = op.getCounts().getType().getDimSize(0) + 1;
  backend.runTeams(host, op, "", groups,
                   [&](Kernel &kernel, const Team &team, Val group) {
                     KeepBestEmitter(kernel, team, op).emit(group);
                   });
}
