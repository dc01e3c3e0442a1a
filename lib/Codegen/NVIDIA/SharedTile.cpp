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
  rowStep = threads / chunks;
  for (int first = 0; first < height; first += rowStep)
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
    for (auto [i, source] : llvm::enumerate(sources)) {
      Val valid = source.valid;
      if (columns.limit)
        valid = valid & (at < *columns.limit);
      // The swizzle repeats every 8 rows, so constant offsets can save
      // registers.
      size_t alike = rowStep % 8 == 0 ? 0 : i;
      Ptr to = tile.at(rows[alike] + firstRow, at + firstColumn) +
               (i - alike) * rowStep * tile.columns;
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
