// Loops over a thread's chunks of a row.

#include "Team.h"

#include <numeric>

using namespace mlir;
using namespace moe;

Chunks::Chunks(const Team &team, int64_t size, bool vectorize) : team(team) {
  auto share = uint64_t(llvm::divideCeilSigned(size, team.threads));
  auto upTo = [&](uint64_t most) {
    return int(std::min<uint64_t>(team.lanes, most));
  };
  // Only a lone thread takes a narrower last chunk.
  if (vectorize && size > 0)
    lanes = team.threads == 1
                ? upTo(llvm::bit_floor(share))
                : int(std::gcd(upTo(llvm::bit_ceil(share)), size));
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
