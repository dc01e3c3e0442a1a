// Compares a layout's spans with a model that sorts single rows.

#include "Runtime/Layout.h"

#include <algorithm>
#include <gmock/gmock.h>
#include <map>
#include <random>

using namespace moe::runtime;

namespace {
struct Row {
  int64_t source, sourceRow, expert;
};

/// A row's source, its row there, its destination and its row there.
using Move = std::array<int64_t, 4>;

struct World {
  World(const LayoutShape &shape, int64_t ranks, std::vector<int32_t> table)
      : shape(shape), counts(std::move(table)), layouts(ranks), arrived(ranks) {
    int64_t width = shape.getNumCounts();
    for (int64_t rank = 0; rank < ranks; ++rank) {
      if (shape.fixedRows)
        layouts[rank].assignFixed(shape, rank);
      else
        layouts[rank].assign(shape, rank, {counts.data(), size_t(width)});
      int64_t span = shape.ranks * shape.stride;
      int64_t first = rank / span * span + rank % shape.stride, next = 0;
      for (int64_t i = 0; i < width; ++i)
        for (int row = 0; row < counts[rank * width + i]; ++row)
          arrived[first + i / shape.experts * shape.stride].push_back(
              {rank, next++, i % shape.experts});
    }
    for (int64_t rank = 0; rank < ranks; ++rank) {
      std::vector<Row> &rows = arrived[rank];
      if (!shape.tokens) {
        std::ranges::sort(rows, {}, [](Row row) {
          return std::tuple(row.expert, row.source, row.sourceRow);
        });
        continue;
      }
      auto own = std::ranges::equal_range(rows, rank, {}, &Row::source);
      std::ranges::rotate(rows, own.begin() + std::ssize(own) / 2);
    }
  }

  std::vector<MoeAbiSpan> list(int64_t rank, int64_t chunk, int64_t group,
                               MoeAbiSide side) {
    std::vector<MoeAbiSpan> spans;
    for (const MoeAbiSpan *span = layouts[rank].listSpans(chunk, group, side);
         span->rows; ++span)
      spans.push_back(*span);
    return spans;
  }

  std::vector<Move> getExpectedMoves(int64_t chunk, int64_t group) const {
    auto isIn = [](int64_t i, int64_t size, int64_t part, int64_t parts) {
      return part == MOE_ABI_ALL ||
             (part * size / parts <= i && i < (part + 1) * size / parts);
    };
    std::vector<Move> moves;
    for (int64_t rank = 0; rank < std::ssize(arrived); ++rank) {
      const std::vector<Row> &rows = arrived[rank];
      for (int64_t i = 0; i < std::ssize(rows); ++i)
        if (isIn(i, std::ssize(rows), chunk, shape.chunks) &&
            isIn(rows[i].expert, shape.experts, group, shape.groups))
          moves.push_back({rows[i].source, rows[i].sourceRow, rank, i});
    }
    return moves;
  }

  /// Pairs up the messages as a transport would.
  std::vector<Move> getMoves(int64_t chunk, int64_t group) {
    std::map<std::pair<int64_t, int64_t>, std::vector<MoeAbiSpan>> sent, taken;
    for (int64_t rank = 0; rank < std::ssize(layouts); ++rank) {
      for (MoeAbiSpan span : list(rank, chunk, group, MoeAbiSourceSide))
        sent[{rank, span.peer}].push_back(span);
      for (MoeAbiSpan span : list(rank, chunk, group, MoeAbiExpertSide))
        taken[{span.peer, rank}].push_back(span);
    }
    EXPECT_EQ(sent.size(), taken.size());
    std::vector<Move> moves;
    for (const auto &[ends, sends] : sent) {
      EXPECT_EQ(sends.size(), taken[ends].size());
      for (size_t i = 0; i < sends.size(); ++i) {
        MoeAbiSpan receive = taken[ends].at(i);
        EXPECT_EQ(sends[i].rows, receive.rows);
        for (int64_t row = 0; row < receive.rows; ++row)
          moves.push_back({ends.first, sends[i].first + row, ends.second,
                           receive.first + row});
      }
    }
    std::ranges::sort(moves, {}, [](Move m) { return std::pair(m[2], m[3]); });
    return moves;
  }

  void checkPart(int64_t chunk, int64_t group) {
    std::vector<Move> expected = getExpectedMoves(chunk, group);
    ASSERT_EQ(getMoves(chunk, group), expected);
    auto move = expected.begin();
    for (int64_t rank = 0; rank < std::ssize(layouts); ++rank) {
      int64_t end = -1;
      for (MoeAbiSpan run : list(rank, chunk, group, MoeAbiExpertRuns)) {
        ASSERT_GT(run.first, end) << "the runs are not the fewest";
        end = run.first + run.rows;
        for (int64_t row = run.first; row < end; ++row, ++move)
          ASSERT_TRUE(move != expected.end() && (*move)[2] == rank &&
                      (*move)[3] == row);
      }
    }
    ASSERT_EQ(move, expected.end());
  }

  LayoutShape shape;
  std::vector<int32_t> counts;
  std::vector<Layout> layouts;
  std::vector<std::vector<Row>> arrived;
};
} // namespace

TEST(Layout, MatchesSortedRows) {
  std::mt19937 random(1);
  auto upTo = [&](int most) { return 1 + int(random() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    LayoutShape shape{upTo(4), upTo(2), upTo(4),
                      upTo(4), upTo(3), trial % 2 == 0};
    if (trial % 5 == 0) {
      shape.experts = 1;
      shape.fixedRows = upTo(6) - 1;
    }
    int64_t ranks = shape.ranks * shape.stride * upTo(2);
    std::vector<int32_t> counts(ranks * shape.getNumCounts());
    int sparsity = upTo(4);
    for (int32_t &count : counts)
      count = shape.fixedRows.value_or(upTo(sparsity) == 1 ? upTo(6) - 1 : 0);

    World world(shape, ranks, counts);
    for (int64_t chunk = MOE_ABI_ALL; chunk < shape.chunks; ++chunk)
      for (int64_t group = MOE_ABI_ALL; group < shape.groups; ++group)
        ASSERT_NO_FATAL_FAILURE(world.checkPart(chunk, group));
    for (int64_t rank = 0; rank < ranks; ++rank)
      for (int64_t e = 0; e < shape.experts; ++e)
        ASSERT_EQ(world.layouts[rank].getReceived()[e],
                  std::ranges::count(world.arrived[rank], e, &Row::expert));
  }
}

TEST(Layout, SendsTokensInOneMessageToAPeerAndTwoToItself) {
  constexpr int64_t ranks = 256, experts = 2, rank = 100;
  std::vector<int32_t> counts(ranks * experts, 3);
  Layout layout;
  layout.assign({.ranks = ranks, .experts = experts, .tokens = true}, rank,
                {counts.data(), 0});
  for (MoeAbiSide side : {MoeAbiSourceSide, MoeAbiExpertSide}) {
    std::vector<int> messages(ranks), expected(ranks, 1);
    expected[rank] = 2;
    for (const MoeAbiSpan *span =
             layout.listSpans(MOE_ABI_ALL, MOE_ABI_ALL, side);
         span->rows; ++span)
      ++messages[span->peer];
    EXPECT_EQ(messages, expected);
  }
}
