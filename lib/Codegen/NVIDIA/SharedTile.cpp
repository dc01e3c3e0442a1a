// Swizzled addresses in shared memory, and copies from global memory.

#include "SharedTile.h"
#include "Instructions.h"

#include <numeric>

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

TileCopy::Columns TileCopy::getColumns(const TensorRef &tensor, Val first,
                                       int tileSize, int scale) {
  int64_t size = tensor.shape.back() * scale;
  return {size % tileSize == 0 ? std::nullopt
                               : std::optional(size - first * scale),
          tensor.strides.back() / scale,
          tensor.getAlignment(std::gcd(size, tileSize))};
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

Vals nvidia::pipeline(KernelBuilder &kb, Val steps, int stages,
                      const Vals &initial, function_ref<void(Val, Val)> load,
                      function_ref<Vals(Val, Val, Vals)> use) {
  // One loop fills the ring and then uses it, so each body is emitted once.
  int lead = stages - 1;
  Vals results =
      kb.loop(steps + lead, initial, [&](Val ahead, const Vals &values) {
        Val step = ahead - lead, isFilled = step >= 0;
        kb.when(isFilled, [&] {
          awaitCopies(kb, lead - 1);
          // After this, every thread's part of this step has landed, and no
          // thread still reads the last step's buffer, which is filled next.
          synchronizeBlock(kb);
        });
        kb.when(ahead < steps, [&] { load(ahead, ahead % stages); });
        // Even an empty group is committed, so that groups count steps.
        commitCopies(kb);
        return kb.choose(
            isFilled, [&] { return use(step, step % stages, values); },
            [&] { return values; });
      });
  // The last buffer may be overwritten only when every thread has read it.
  synchronizeBlock(kb);
  return results;
}
