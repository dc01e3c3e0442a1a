// Loops over a thread's chunks of a row.

#include "Team.h"

#include <numeric>

using namespace mlir;
using namespace moe;

Chunks::Chunks(const Team &team, int64_t size, bool vectorize) : team(team) {
  if (vectorize)
    lanes = int(std::min<int64_t>(
        team.lanes,
        llvm::bit_floor(std::max<uint64_t>(size / team.threads, 1))));
  // Only a lone thread takes a narrower last chunk.
  if (team.threads > 1)
    lanes = int(std::gcd(lanes, size));
  tail = int(size % lanes);
  end = size - tail;
}

Vals Chunks::forWholeChunks(KernelBuilder &kb, ArrayRef<Val> initial,
                            Body body) const {
  // The bounds are the same for every thread, so a short loop is unrolled.
  int stride = team.threads * lanes;
  return kb.loop({0, end, stride}, initial, [&](Val start, Vals carried) {
    Val first = start + team.thread * lanes;
    return kb.choose(
        end % stride == 0 ? Val(1) : first < end,
        [&] { return body(first, lanes, carried); }, [&] { return carried; });
  });
}

void Chunks::forEach(KernelBuilder &kb, Body body) const {
  forWholeChunks(kb, {}, body);
  if (tail)
    body(end, tail, {});
}

Val Chunks::reduce(KernelBuilder &kb, Val neutral, Combiner combine,
                   Body body) const {
  Val partial = forWholeChunks(kb, kb.splat(neutral, lanes), body).front();
  Val total = kb.reduceLanes(partial, combine);
  if (!tail)
    return total;
  partial = body(end, tail, {kb.splat(neutral, tail)}).front();
  return combine(total, kb.reduceLanes(partial, combine));
}
