// Where the rows of an exchange lie, as moe/ModuleABI.h defines it.

#ifndef MOE_RUNTIME_LAYOUT_H
#define MOE_RUNTIME_LAYOUT_H

#include "moe/ModuleABI.h"

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace moe::runtime {

struct LayoutShape {
  bool operator==(const LayoutShape &) const = default;

  /// Which of the layout's members a rank of the communicator is.
  int64_t getMember(int64_t rank) const { return rank / stride % ranks; }
  /// The rank that is `member` of the same layout as `rank`.
  int64_t getPeer(int64_t rank, int64_t member) const {
    return rank + (member - getMember(rank)) * stride;
  }
  int64_t getNumCounts() const { return ranks * experts; }

  int64_t ranks = 1, stride = 1, experts = 1, chunks = 1, groups = 1;
  bool tokens = false;
  /// Given unless the layout is ragged, and then `experts` is 1.
  std::optional<int32_t> fixedRows;
};

/// The counts of each rank of the communicator.
struct CountTable {
  const int32_t *operator[](int64_t rank) const { return data + rank * stride; }

  const int32_t *data;
  size_t stride;
};

/// One rank's view of a layout. It keeps its memory from one use to the next.
class Layout {
public:
  /// Takes time in proportion to the counts of all members. None is negative.
  void assign(const LayoutShape &shape, int64_t rank, CountTable counts);
  /// Costs nothing if that is what the layout already is.
  void assignFixed(const LayoutShape &shape, int64_t rank);

  /// The rows that arrive for each of this rank's experts.
  std::span<const int32_t> getReceived() const { return received; }

  /// As MoeAbiCall::listSpans, in time in proportion to one rank's counts.
  const MoeAbiSpan *listSpans(int64_t chunk, int64_t group, MoeAbiSide side);

private:
  /// The rows that one rank has for one expert. On the experts' side they may
  /// wrap around the end.
  struct Block {
    int64_t sourceRow, expertRow, rows;
  };

  void placeOutgoing(CountTable counts);
  void placeIncoming(CountTable counts);
  void listMessages(int64_t chunk, int64_t group, bool isSource,
                    std::vector<MoeAbiSpan> &spans) const;

  LayoutShape shape;
  int64_t rank = 0;
  /// By the member at the other end, and then by expert. An incoming block's
  /// `sourceRow` counts from the first row that its source has for this rank.
  std::vector<Block> outgoing, incoming;
  /// For each expert of each member, the rows that arrive.
  std::vector<int64_t> expertTotals;
  /// For each member, the rows that arrive and, with `tokens`, the rotation.
  std::vector<int64_t> totals, middles;
  std::vector<int32_t> received, fixedCounts;
  /// For each side.
  std::array<std::vector<MoeAbiSpan>, 3> lists;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_LAYOUT_H
