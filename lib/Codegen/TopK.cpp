// Finds a row's best keys in k rounds, each of which takes the team's maximum.

#include "TopK.h"
#include "Ranks.h"

#include <numeric>

using namespace mlir;
using namespace moe;

/// The most keys that a thread holds in registers.
static constexpr int64_t mostHeldKeys = 32;

/// Sorts with Batcher's odd-even merges, greatest first.
static void sortDescending(MutableArrayRef<Val> values) {
  size_t count = values.size();
  for (size_t run = 1; run < count; run *= 2)
    for (size_t gap = run; gap > 0; gap /= 2)
      for (size_t i = 0; i + gap < count; ++i) {
        bool startsPair = bool(i & gap) == (gap < run);
        if (!startsPair || i / (2 * run) != (i + gap) / (2 * run))
          continue;
        Val a = values[i], b = values[i + gap];
        values[i] = max(a, b);
        values[i + gap] = min(a, b);
      }
}

namespace {
class TopKEmitter {
public:
  TopKEmitter(Kernel &kernel, TopKOp op, const Team &team, Val row)
      : kb(kernel.kb), team(team), keys(kernel.getTensor(op.getKeys())),
        ids(kernel.getTensor(op.getIds())), size(keys.shape[1]),
        k(ids.shape[1]), run(llvm::divideCeilSigned(size, team.threads)),
        row(row), never(getLeastKey(kb)) {}

  void emit() {
    if (team.threads > 1 && k <= team.threads && run <= mostHeldKeys)
      mergeQueues();
    else
      rescanKeys();
  }

private:
  Val load(Val first, int lanes) {
    return kb.splat(keys.load({row, first}, 0b10, lanes), lanes);
  }

  /// The keys are cut into a run for each thread, and padded with -inf.
  Vals loadRun(Val thread) {
    int lanes = int(std::gcd(std::gcd(run, size), team.lanes));
    Vals values;
    for (int64_t offset = 0; offset < run; offset += lanes) {
      Val first = thread * run + offset;
      Val isInside = run * team.threads == size ? Val(1) : first < size;
      Val chunk =
          select(isInside, load(select(isInside, first, 0), lanes), never);
      for (int i = 0; i < lanes; ++i)
        values.push_back(kb.lane(chunk, i));
    }
    return values;
  }

  /// Each thread sorts its run into a queue, and a round pops the best head.
  /// Columns would triple the cost of sorting, so a key has only a *tag*: its
  /// thread, and how many equal keys that thread has popped. Thread j keeps
  /// choice j, and looks its column up at the end.
  void mergeQueues() {
    Vals queue = llvm::map_to_vector(loadRun(team.thread),
                                     [&](Val key) { return withoutNaN(key); });
    sortDescending(queue);
    queue.truncate(std::min(run, k));
    for (Val &key : queue)
      key = makeSortable(key);
    queue.push_back(kb.i32(INT32_MIN));

    // Tags are complemented, so that the greatest has the lowest column.
    Val firstTag = (team.thread * mostHeldKeys) ^ -1, tag = firstTag;
    Val keptKey = 0, keptTag = 0;
    for (int64_t choice = 0; choice < k; ++choice) {
      Val best = team.maximum(queue[0]);
      Val winner = team.maximum(select(equal(queue[0], best), tag, INT32_MIN));
      keptKey = select(equal(team.thread, choice), best, keptKey);
      keptTag = select(equal(team.thread, choice), winner, keptTag);
      Val isOurs = equal(tag, winner), repeats = equal(queue[0], queue[1]);
      tag = select(isOurs, select(repeats, tag - 1, firstTag), tag);
      for (size_t i = 0; i + 1 < queue.size(); ++i)
        queue[i] = select(isOurs, queue[i + 1], queue[i]);
    }
    kb.when(team.thread < k, [&] {
      Val key = kb.bitcast(flipNegative(keptKey), kb.getF32Type());
      ids.store({row, team.thread},
                select(key > never, findColumn(key, keptTag ^ -1), -1));
    });
  }

  Val findColumn(Val key, Val tag) {
    Val thread = tag / mostHeldKeys, toSkip = tag % mostHeldKeys;
    // Steps back from the run's end, once for the column and each later one.
    Val column = (thread + 1) * run;
    for (Val other : loadRun(thread)) {
      toSkip = toSkip - kb.i32(equal(other, key));
      column = column + (toSkip >> 31);
    }
    return column;
  }

  /// A round finds the best rank below the last, so none is marked.
  void rescanKeys() {
    constexpr int64_t unranked = INT64_MIN;
    Chunks chunks(team, size, /*vectorize=*/true);
    kb.loop(k, kb.i64(INT64_MAX), [&](Val choice, const Vals &last) {
      Val best = team.maximum(chunks.reduce(
          kb, kb.i64(unranked), [](Val a, Val b) { return max(a, b); },
          [&](Val first, int lanes, const Vals &partial) {
            Val rank = getRanks(load(first, lanes), first);
            return Vals{
                max(partial[0], select(rank < last[0], rank, unranked))};
          }));
      kb.when(equal(team.thread, 0), [&] {
        Val isChosen = kb.i32(best >> 32) > makeSortable(never);
        ids.store({row, choice},
                  select(isChosen, INT32_MAX - kb.i32(best), -1));
      });
      return Vals{best};
    });
  }

  KernelBuilder &kb;
  const Team &team;
  TensorRef keys, ids;
  int64_t size, k, run;
  Val row;
  Val never; ///< The key that is never chosen.
};
} // namespace

void moe::emitTopK(Kernel &kernel, TopKOp op, const Team &team, Val row) {
  TopKEmitter(kernel, op, team, row).emit();
}
