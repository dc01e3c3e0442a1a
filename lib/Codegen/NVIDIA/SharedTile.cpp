// Swizzled addresses in shared memory, and copies from global memory.

#include "SharedTile.h"
#include "Instructions.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

Ptr SharedTile::at(Val row, Val column) const {
  constexpr int chunksInBanks = 8;
  int chunks = columns / getChunkElements();
  Val key = row / std::max(chunksInBanks / chunks, 1) %
            std::min(chunks, chunksInBanks);
  return data + (row * columns + (column ^ (key * getChunkElements())));
}

TileCopy::TileCopy(KernelBuilder &kb, Type element, int height, int width,
                   int threads)
    : kb(kb) {
  int chunkElements = SharedTile::chunkBytes / int(sizeOf(element));
  int chunks = width / chunkElements;
  Val thread = getThreadIndex(kb);
  column = thread % chunks * chunkElements;
  for (int first = 0; first < height; first += threads / chunks)
    rows.push_back(thread / chunks + first);
  if (height * chunks < threads)
    isActive = thread < height * chunks;
}

void TileCopy::start(const SharedTile &tile, int firstRow, int firstColumn,
                     ArrayRef<Source> sources, const Columns &columns) const {
  int elementBytes = int(sizeOf(tile.data.element));
  int pieceBytes = columns.stride == 1 ? int(columns.alignment) : elementBytes;
  int pieceElements = pieceBytes / elementBytes;
  auto copyPiece = [&](Val offset) {
    Val at = column + offset;
    for (auto [row, source] : llvm::zip_equal(rows, sources)) {
      Val valid = source.valid;
      if (columns.limit)
        valid = valid & (at < *columns.limit);
      Ptr to = tile.at(row + firstRow, at + firstColumn);
      Ptr from = source.start + at * columns.stride;
      if (pieceBytes >= 4)
        copyAsync(to, from, pieceBytes, valid);
      else
        to.store(kb.choose(
            valid, [&] { return Vals{from.load()}; },
            [&] { return Vals{kb.constant(from.element, 0)}; })[0]);
    }
  };
  kb.when(isActive, [&] {
    if (pieceBytes == SharedTile::chunkBytes)
      copyPiece(0);
    else
      kb.forEach({0, tile.getChunkElements(), pieceElements}, copyPiece);
  });
}
