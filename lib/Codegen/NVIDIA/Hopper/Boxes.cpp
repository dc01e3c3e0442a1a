// Pieces of two 16-bit elements move four at a time, and others one by one.

#include "Boxes.h"
#include "Instructions.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

TensorMap hopper::mapRows(Host &host, const StridedView &view, int64_t columns,
                          Val rows, int boxRows) {
  auto argument = dyn_cast<BlockArgument>(view.root);
  bool hasCallersStride =
      argument && !cast<ShapedType>(argument.getType()).hasStaticShape();
  return {.data = host.getData(view.root) + view.offset,
          .columns = columns,
          .rows = rows,
          .rowStride =
              hasCallersStride ? host.getRowStride(argument) : view.strides[0],
          .boxRows = boxRows};
}

TensorMap hopper::mapRows(Host &host, const Stage &stage,
                          const BoxedMatrix &matrix) {
  return mapRows(host, matrix.view, stage.width * matrix.countParts(),
                 host.getRows(stage.op.getResult(0)), warpRows);
}

static Val getRow(Val lane, size_t piece) { return lane / 4 + piece % 2 * 8; }

static Val getColumn(Val lane, size_t piece, int lanes) {
  return (lane % 4 + piece / 2 * 4) * lanes;
}

Val hopper::getPieceRow(const Warp &warp, size_t piece) {
  return getRow(warp.thread, piece);
}

Val hopper::getPieceColumn(const Warp &warp, size_t piece, int lanes) {
  return getColumn(warp.thread, piece, lanes);
}

/// Pinned, or LLVM would hold every address in a register through all tiles.
static Val getLane(const Box &box) {
  return pin(getThreadIndex(box.data.address.getBuilder()))[0] % warpSize;
}

static bool movesAsMatrices(const Box &box, int lanes) {
  return lanes == 2 && sizeOf(box.data.element) == 2;
}

/// What this thread addresses to move four pieces from `first` on.
static Ptr getMatrixRow(const Box &box, size_t first) {
  Val lane = getLane(box);
  return box.at(lane % 16, lane / 16 * 8 + first * 4);
}

static Ptr getPiece(const Box &box, size_t piece, int lanes) {
  Val lane = getLane(box);
  return box.at(getRow(lane, piece), getColumn(lane, piece, lanes));
}

Vals Box::read(int lanes) const {
  KernelBuilder &kb = data.address.getBuilder();
  Vals pieces;
  while (int(pieces.size()) < columns / 2 / lanes) {
    if (!movesAsMatrices(*this, lanes)) {
      pieces.push_back(getPiece(*this, pieces.size(), lanes)
                           .load(lanes, lanes * sizeOf(data.element)));
      continue;
    }
    for (Val word : loadMatrices(getMatrixRow(*this, pieces.size()),
                                 /*transposed=*/false))
      pieces.push_back(kb.bitcast(word, data.element));
  }
  return pieces;
}

void Box::write(size_t first, ArrayRef<Val> pieces) const {
  KernelBuilder &kb = data.address.getBuilder();
  int lanes = pieces.front().getLanes();
  if (!movesAsMatrices(*this, lanes)) {
    for (auto [piece, value] : llvm::enumerate(pieces))
      getPiece(*this, first + piece, lanes)
          .store(value, lanes * sizeOf(data.element));
    return;
  }
  storeMatrices(getMatrixRow(*this, first),
                llvm::map_to_vector(pieces, [&](Val pair) {
                  return kb.bitcast(pair, kb.getI32Type());
                }));
}

Ptr Staging::take() const {
  KernelBuilder &kb = data.address.getBuilder();
  Val first = 0;
  if (batch < boxes) {
    first = next.load();
    next.store((first + batch) % boxes);
  }
  awaitStoreSources(kb, boxes / batch - 1);
  Warp(kb).synchronize();
  return data.plusBytes(first * SharedLayout::boxBytes);
}

void Staging::publish() const {
  KernelBuilder &kb = data.address.getBuilder();
  fenceSharedProxy(kb);
  Warp(kb).synchronize();
}
