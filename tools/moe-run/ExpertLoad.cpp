// Prints how many rows each expert and each rank had to work on.

#include "ExpertLoad.h"

using namespace llvm;
using namespace moe;

using Counts = std::vector<int32_t>;

/// The largest over the mean.
static double findImbalance(ArrayRef<int64_t> rows) {
  int64_t total = sum_of(rows);
  return total ? double(*max_element(rows)) * rows.size() / total : 1;
}

static void printTable(ArrayRef<Counts> ranks, const Grid &grid,
                       raw_ostream &report) {
  constexpr size_t expertsInLine = 8;
  SmallVector<int64_t> rankRows, expertRows;
  report << "  rank      rows  expert:rows";
  for (auto [rank, counts] : enumerate(ranks)) {
    rankRows.push_back(sum_of(counts, int64_t(0)));
    append_range(expertRows, counts);
    report << formatv("\n{0,6}{1,10}", rank, rankRows.back());
    for (auto [local, rows] : enumerate(counts)) {
      if (local > 0 && local % expertsInLine == 0)
        report << formatv("\n{0,16}", "");
      report << formatv("  {0}:{1}",
                        grid.getExpertRun(rank) * counts.size() + local, rows);
    }
  }
  report << formatv("\nimbalance, the most rows over the mean: {0:F2} among "
                    "ranks, {1:F2} among experts\n",
                    findImbalance(rankRows), findImbalance(expertRows));
}

Error moe::printExpertLoad(const Layer &layer, const Timeline &timeline,
                           raw_ostream &report) {
  bool routes = false;
  for (const Event &event : timeline.front()) {
    if (event.counts.empty())
      continue;
    routes = true;
    std::vector<Counts> ranks;
    if (Error error = layer.getTeam().gatherLists(event.counts).moveInto(ranks))
      return error;
    if (layer.getTeam().isRoot())
      printTable(ranks, layer.getGrid(), report);
  }
  if (!routes)
    report << formatv("'{0}' routes no rows to experts\n", layer.getName());
  return Error::success();
}
