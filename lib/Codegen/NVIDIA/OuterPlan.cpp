// Chooses an outer product's tiles and parts, and the order of the tiles.

#include "OuterPlan.h"
#include "../StageRows.h"
#include "Hopper/Plan.h"
#include "moe/Transforms/Views.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

/// For 16-bit elements: whether the rows are whole, aligned runs of 16 bytes.
static bool hasWholeChunks(Value factor) {
  StridedView view = *resolveView(factor);
  int64_t columns = cast<ShapedType>(factor.getType()).getDimSize(1);
  return (columns | view.offset | view.strides.front()) % 8 == 0;
}

static std::string findObstacle(const OuterPlan &plan) {
  Value lhs = plan.op.getLhs(), rhs = plan.op.getRhs();
  if (!plan.tensorCoreElement)
    return llvm::formatv(
        "wgmma needs operands of one 16-bit type, but they are {0} and {1}",
        getElementTypeOrSelf(lhs), getElementTypeOrSelf(rhs));
  if (plan.experts > hopper::mostGroups)
    return llvm::formatv("it has {0} experts, and the limit is {1}",
                         plan.experts, hopper::mostGroups);
  for (Value factor : {lhs, rhs})
    if (!hasWholeChunks(factor))
      return llvm::formatv(
          "the rows of {0} are not whole, aligned runs of 16 bytes",
          factor.getType());
  return "";
}

static TilePlan chooseGeneralTile(const OuterPlan &plan) {
  auto fit = [](int64_t size, int least, int most) {
    return int(llvm::PowerOf2Ceil(std::clamp<int64_t>(size, least, most)));
  };
  if (!plan.tensorCoreElement)
    return {fit(plan.height, 8, 64), fit(plan.width, 16, 128), 32, 3};
  // Copies of single elements take registers that the tallest tile lacks.
  bool isAligned =
      hasWholeChunks(plan.op.getLhs()) && hasWholeChunks(plan.op.getRhs());
  int rows = fit(plan.height, 16, isAligned ? 128 : 64);
  // Each of the four warps needs a square of 16.
  return {rows, fit(plan.width, rows == 16 ? 64 : 32, 128), 32, 4};
}

static TilePlan chooseWgmmaTile(int64_t width) {
  // Each tile loads its rows again, which costs about as much as this many
  // columns.
  constexpr int reload = 32;
  auto cost = [&](int64_t columns) {
    return llvm::divideCeilSigned(width, columns) * (columns + reload);
  };
  int columns = std::ranges::min({256, 192, 128, 64}, {}, cost);
  return {2 * hopper::side, columns, hopper::side, 4, 384};
}

/// Fills most of one wave of `slots` blocks, or else of two.
static int64_t chooseParts(int64_t tiles, int64_t slots) {
  int64_t parts = std::max<int64_t>(slots / tiles, 1);
  return parts * tiles * 5 >= slots * 4 ? parts : 2 * slots / tiles;
}

OuterPlan::OuterPlan(OuterProductOp op, const Target &target)
    : op(op), experts(Groups(op).size()),
      height(op.getLhs().getType().getDimSize(1)),
      width(op.getRhs().getType().getDimSize(1)) {
  Type element = op.getLhs().getType().getElementType();
  if (!element.isF32() && element == op.getRhs().getType().getElementType())
    tensorCoreElement = element;
  obstacle = findObstacle(*this);
  usesWgmma = target.isHopper && obstacle.empty();
  tile = usesWgmma ? chooseWgmmaTile(width) : chooseGeneralTile(*this);
  rowTiles = llvm::divideCeilSigned(height, int64_t(tile.rows));
  columnTiles = llvm::divideCeilSigned(width, int64_t(tile.columns));
  // Those of an H100 and an A100. The workspace cannot depend on the device.
  int64_t multiprocessors = target.sm >= 90 ? 132 : 108;
  mostParts = chooseParts(experts * countTiles(),
                          multiprocessors * (usesWgmma ? 1 : 2));
}

Val OuterPlan::countParts(Host &host) const {
  // With fewer, writing a part's sums takes longer than making them.
  constexpr int64_t leastTerms = 256;
  if (mostParts == 1)
    return 1;
  Val rows = expectLiveRows(host.getRows(op.getSummedRows()), op.getCounts());
  return min(max(rows / (experts * leastTerms), 1), mostParts);
}

static constexpr int64_t counterBytes = 128;

Val OuterPlan::getScratchBytes(Host &host) const {
  Val parts = countParts(host);
  return select(parts > 1, parts * (countElements() * 4), 0) + counterBytes;
}

Ptr OuterPlan::getPartialSums(Host &host) const {
  return (host.getScratch() + counterBytes).as(host.kb.getF32Type());
}

OuterTile OuterPlan::locate(Val number, Val parts,
                            function_ref<RowTile(Val)> find) const {
  Val matrix = number / countTiles(), part = matrix % parts;
  RowTile group = find(matrix / parts);
  Val each = roundUp(ceilDiv(group.rows, parts), tile.depth);
  Val first = min(part * each, group.rows);
  RowTile terms = mostParts == 1 ? group
                                 : RowTile{group.expert, group.firstRow + first,
                                           min(group.rows - first, each)};

  // Tiles go down a panel and then across it, so that those that run at one
  // time are near a square, and share both operands in L2.
  int64_t panelRows = std::min<int64_t>(rowTiles, 16);
  Val inMatrix = number % countTiles();
  Val panel = inMatrix / (panelRows * columnTiles) * panelRows;
  Val inPanel = inMatrix % (panelRows * columnTiles);
  Val down =
      rowTiles % panelRows ? min(rowTiles - panel, panelRows) : panelRows;
  return {terms, part, (panel + inPanel % down) * tile.rows,
          inPanel / down * tile.columns};
}
