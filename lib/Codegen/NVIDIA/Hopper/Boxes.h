// Moves a warp's 16 rows of a matrix between registers and boxes in shared
// memory, in the layout of wgmma's sums.
//
// A *piece* is what a thread has of one row among 8 raw columns of sums. A quad
// of threads has neighbouring pieces. Even pieces are in the upper 8 rows.

#ifndef MOE_LIB_CODEGEN_NVIDIA_HOPPER_BOXES_H
#define MOE_LIB_CODEGEN_NVIDIA_HOPPER_BOXES_H

#include "../DeviceKernel.h"
#include "../Instructions.h"
#include "../SharedTile.h"
#include "Plan.h"

namespace moe::nvidia::hopper {

/// The map of `columns` in each row of a view, which may be of an argument.
TensorMap mapRows(Host &host, const StridedView &view, int64_t columns,
                  Val rows, int boxRows);
/// The map of one of a stage's matrices, in a warp's boxes.
TensorMap mapRows(Host &host, const Stage &stage, const BoxedMatrix &matrix);

Val getPieceRow(const Warp &warp, size_t piece);
/// For pieces of `lanes` elements.
Val getPieceColumn(const Warp &warp, size_t piece, int lanes);

/// A warp's rows, each of 128 bytes.
struct Box : SharedTile {
  explicit Box(Ptr data)
      : SharedTile{data, warpRows, slabRowBytes / int(sizeOf(data.element))} {}

  static constexpr size_t piecesAtOnce = 4;

  /// Gives all the pieces.
  Vals read(int lanes) const;
  /// Writes `piecesAtOnce`, of which the first has the number `first`.
  void write(size_t first, llvm::ArrayRef<Val> pieces) const;
};

/// A warp's staging memory. As boxes, it is filled and stored in rotation, a
/// batch at a time. The warp calls `commitStores` once for each batch.
struct Staging {
  /// Waits until the next batch's boxes have been read, and gives the first.
  Ptr take() const;
  /// Lets `storeBox`, and the other threads, read what the warp has written.
  void publish() const;

  Ptr data;
  int boxes, batch;
  /// A variable that starts at 0: the first box of the next batch.
  Ptr next;
};

} // namespace moe::nvidia::hopper

#endif // MOE_LIB_CODEGEN_NVIDIA_HOPPER_BOXES_H
