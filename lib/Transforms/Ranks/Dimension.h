// Follows an axis of one tensor to all the axes that must be cut with it.

#ifndef MOE_LIB_TRANSFORMS_RANKS_DIMENSION_H
#define MOE_LIB_TRANSFORMS_RANKS_DIMENSION_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/MapVector.h"

namespace moe {

/// An axis that runs through a dimension `blocks` times, as the columns of a
/// fused gate and up projection do twice through an expert's width.
struct Axis {
  mlir::Value tensor;
  unsigned number = 0;
  int64_t blocks = 1;

  int64_t getSize() const {
    return llvm::cast<mlir::ShapedType>(tensor.getType()).getDimSize(number);
  }
  bool operator==(const Axis &) const = default;
};

/// Why an op cannot work on a part of a dimension.
enum class Hindrance { None, Reduces, ReadsPosition, NeedsAll };

/// What an op does with an axis of a tensor that it reads or makes.
struct Passage {
  llvm::SmallVector<Axis> sameAxes;
  Hindrance hindrance = Hindrance::None;
};
Passage followAxis(mlir::Operation *op, Axis axis);

/// The source's axis for each of the result's.
llvm::SmallVector<unsigned> getKeptAxes(mlir::tensor::ExtractSliceOp op);

/// The axes that some first ones lead to, at most one of each tensor.
class Dimension {
public:
  struct Obstacle {
    mlir::Operation *op;
    Hindrance hindrance;

    /// `what` is the dimension's name, in the plural.
    std::string describe(llvm::StringRef what) const;
  };

  /// Adds an axis, and all that it leads to.
  void add(Axis first);

  bool contains(mlir::Value tensor) const { return axes.contains(tensor); }
  const Axis &getAxis(mlir::Value tensor) const {
    return axes.find(tensor)->second;
  }
  auto getAxes() const { return llvm::make_second_range(axes); }
  llvm::ArrayRef<Obstacle> getObstacles() const { return obstacles; }

  /// Shrinks every block to one of `parts` equal parts.
  void cut(int64_t parts) const;

private:
  llvm::MapVector<mlir::Value, Axis> axes;
  llvm::SmallVector<Obstacle> obstacles;
};

/// Changes an axis in a tensor's type, and in the op that states it.
void resize(Axis axis, mlir::OpFoldResult size);

/// Gives each use of an empty or constant tensor its own, or unrelated
/// dimensions of one size would meet there.
void unshareSplats(mlir::func::FuncOp function);

} // namespace moe

#endif // MOE_LIB_TRANSFORMS_RANKS_DIMENSION_H
