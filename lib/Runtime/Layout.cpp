// Turns all ranks' counts into the messages of one rank.

#include "Layout.h"

#include <algorithm>
#include <numeric>

using namespace moe::runtime;

template <typename T>
static int64_t sum(const T *first, int64_t count) {
  return std::accumulate(first, first + count, int64_t(0));
}

/// Rows before the middle go to the end.
static int64_t wrap(int64_t row, int64_t total) {
  return row < 0 ? row + total : row;
}

/// The first and the end of `size` things that fall to one of `parts`.
static std::pair<int64_t, int64_t> cut(int64_t size, int64_t part,
                                       int64_t parts) {
  if (part == MOE_ABI_ALL)
    return {0, size};
  return {part * size / parts, (part + 1) * size / parts};
}

void Layout::assign(const LayoutShape &newShape, int64_t newRank,
                    CountTable counts) {
  shape = newShape;
  rank = newRank;
  placeOutgoing(counts);
  placeIncoming(counts);
  // One block wraps around, and one span ends the list.
  for (std::vector<MoeAbiSpan> &list : lists)
    list.reserve(shape.getNumCounts() + 2);
}

void Layout::assignFixed(const LayoutShape &newShape, int64_t newRank) {
  if (shape == newShape && rank == newRank)
    return;
  // Every source has the same counts, so one row serves as the table.
  fixedCounts.assign(newShape.ranks, newShape.fixedRows.value_or(0));
  assign(newShape, newRank, {fixedCounts.data(), 0});
}

void Layout::placeOutgoing(CountTable counts) {
  int64_t experts = shape.experts, size = shape.getNumCounts();
  outgoing.resize(size);
  expertTotals.assign(size, 0);
  middles.resize(shape.ranks);
  totals.resize(shape.ranks);
  for (int64_t source = 0; source < shape.ranks; ++source) {
    int64_t peer = shape.getPeer(rank, source), own = source * experts;
    const int32_t *rows = counts[peer];
    middles[source] =
        sum(&expertTotals[own], experts) + sum(rows + own, experts) / 2;
    // For now, `expertRow` is what earlier sources have for the same expert.
    if (peer == rank)
      for (int64_t i = 0, next = 0; i < size; next += rows[i++])
        outgoing[i] = {next, expertTotals[i], rows[i]};
    for (int64_t i = 0; i < size; ++i)
      expertTotals[i] += rows[i];
  }

  for (int64_t member = 0; member < shape.ranks; ++member) {
    std::span blocks(&outgoing[member * experts], experts);
    const int64_t *arriving = &expertTotals[member * experts];
    totals[member] = sum(arriving, experts);
    if (shape.tokens) {
      int64_t next = -middles[member];
      for (const Block &block : blocks)
        next += block.expertRow;
      for (Block &block : blocks) {
        block.expertRow = wrap(next, totals[member]);
        next += block.rows;
      }
    } else {
      for (int64_t e = 0, next = 0; e < experts; next += arriving[e++])
        blocks[e].expertRow += next;
    }
  }
}

void Layout::placeIncoming(CountTable counts) {
  int64_t experts = shape.experts, self = shape.getMember(rank);
  incoming.resize(shape.getNumCounts());
  for (int64_t source = 0; source < shape.ranks; ++source) {
    const int32_t *rows = counts[shape.getPeer(rank, source)] + self * experts;
    for (int64_t e = 0, next = 0; e < experts; next += rows[e++])
      incoming[source * experts + e] = {.sourceRow = next, .rows = rows[e]};
  }

  int64_t next = shape.tokens ? -middles[self] : 0;
  for (int64_t i = 0; i < shape.getNumCounts(); ++i) {
    Block &block =
        incoming[shape.tokens ? i
                              : i % shape.ranks * experts + i / shape.ranks];
    block.expertRow = wrap(next, totals[self]);
    next += block.rows;
  }
  received.resize(experts);
  std::copy_n(&expertTotals[self * experts], experts, received.begin());
}

void Layout::listMessages(int64_t chunk, int64_t group, bool isSource,
                          std::vector<MoeAbiSpan> &spans) const {
  auto [firstExpert, endExpert] = cut(shape.experts, group, shape.groups);
  int64_t self = shape.getMember(rank), firstPeer = shape.getPeer(rank, 0);
  for (int64_t member = 0; member < shape.ranks; ++member) {
    int64_t total = totals[isSource ? member : self];
    auto [firstRow, endRow] = cut(total, chunk, shape.chunks);
    // Both ends know both rows, so they merge alike.
    int64_t nextSourceRow = -1, nextExpertRow = -1;
    auto add = [&](int64_t sourceRow, int64_t expertRow, int64_t rows) {
      int64_t first = std::max(expertRow, firstRow);
      rows = std::min(expertRow + rows, endRow) - first;
      if (rows <= 0)
        return;
      sourceRow += first - expertRow;
      if (sourceRow == nextSourceRow && first == nextExpertRow)
        spans.back().rows += rows;
      else
        spans.push_back({firstPeer + member * shape.stride,
                         isSource ? sourceRow : first, rows});
      nextSourceRow = sourceRow + rows;
      nextExpertRow = first + rows;
    };
    for (int64_t e = firstExpert; e < endExpert; ++e) {
      const Block &block =
          (isSource ? outgoing : incoming)[member * shape.experts + e];
      int64_t untilEnd = std::min(block.rows, total - block.expertRow);
      add(block.sourceRow, block.expertRow, untilEnd);
      add(block.sourceRow + untilEnd, 0, block.rows - untilEnd);
    }
  }
}

static void mergeRuns(std::vector<MoeAbiSpan> &spans) {
  std::ranges::sort(spans, {}, &MoeAbiSpan::first);
  size_t runs = 0;
  for (MoeAbiSpan span : spans) {
    if (runs && spans[runs - 1].first + spans[runs - 1].rows == span.first)
      spans[runs - 1].rows += span.rows;
    else
      spans[runs++] = {-1, span.first, span.rows};
  }
  spans.resize(runs);
}

const MoeAbiSpan *Layout::listSpans(int64_t chunk, int64_t group,
                                    MoeAbiSide side) {
  std::vector<MoeAbiSpan> &spans = lists.at(side);
  spans.clear();
  listMessages(chunk, group, side == MoeAbiSourceSide, spans);
  if (side == MoeAbiExpertRuns)
    mergeRuns(spans);
  spans.push_back({});
  return spans.data();
}
