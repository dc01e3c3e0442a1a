// Vectorises scalar bodies. A value that all lanes share stays a scalar.

#include "Bodies.h"
#include "moe/Transforms/Lanes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

Vals Position::apply(AffineMap map) const {
  return llvm::map_to_vector(map.getResults(), [&](AffineExpr expr) {
    auto loop = dyn_cast<AffineDimExpr>(expr);
    return loop ? indices[loop.getPosition()] : Val(0);
  });
}

Val Position::load(const TensorRef &tensor, AffineMap map) const {
  unsigned laneAxes = 0;
  for (auto [axis, expr] : llvm::enumerate(map.getResults()))
    laneAxes |= unsigned(expr.isFunctionOfDim(laneLoop)) << axis;
  return tensor.load(apply(map), laneAxes, lanes);
}

Vals moe::emitElementwise(KernelBuilder &kb, Operation *op,
                          ArrayRef<Val> operands) {
  int lanes = 1;
  for (Val operand : operands)
    lanes = std::max(lanes, operand.getLanes());
  SmallVector<Value> values;
  for (Val operand : operands)
    values.push_back(kb.splat(operand, lanes));
  Operation *copy = kb.clone(*op);
  copy->setOperands(values);
  for (Value result : copy->getResults())
    result.setType(kb.withLanes(result.getType(), lanes));
  return kb.wrap(copy->getResults());
}

namespace {
class BodyEmitter {
public:
  BodyEmitter(Kernel &kernel, const Position &position)
      : kernel(kernel), kb(kernel.kb), position(position) {}

  Vals emit(Block &block, ArrayRef<Val> arguments) {
    bind(block.getArguments(), arguments);
    for (Operation &op : block.without_terminator())
      bind(op.getResults(), emit(&op));
    return getWithAllLanes(block.back().getOperands());
  }

private:
  void bind(ValueRange from, ArrayRef<Val> to) {
    for (auto [value, emitted] : llvm::zip_equal(from, to))
      values[value] = emitted;
  }

  Val get(Value value) {
    if (TypedAttr constant; matchPattern(value, m_Constant(&constant)))
      return kb.constant(constant);
    return values.at(value);
  }

  Vals get(ValueRange range) {
    return llvm::map_to_vector(range, [&](Value value) { return get(value); });
  }

  Vals getWithAllLanes(ValueRange range) {
    return llvm::map_to_vector(range, [&](Value value) {
      return kb.splat(get(value), position.lanes);
    });
  }

  Val toIndex(Val value) { return kb.convert(value, kb.getIndexType()); }

  Vals emit(Operation *op) {
    return TypeSwitch<Operation *, Vals>(op)
        .Case<linalg::IndexOp, PositionOp>(
            [&](auto index) { return Vals{emitIndex(index.getDim())}; })
        .Case<tensor::DimOp, tensor::ExtractOp, CheckIndexOp, ReceiveBoundOp>(
            [&](auto typed) { return Vals{emitValue(typed)}; })
        .Case([&](scf::IfOp branch) { return emitBranch(branch); })
        .Case([&](scf::ForOp loop) { return emitLoop(loop); })
        .Default([&](Operation *) {
          return emitElementwise(kb, op, get(op->getOperands()));
        });
  }

  Val emitIndex(uint64_t loop) {
    return kb.sequence(toIndex(position.indices[loop]),
                       loop == position.laneLoop ? position.lanes : 1);
  }

  Val emitValue(tensor::DimOp op) {
    int64_t axis = *op.getConstantIndex();
    return toIndex(axis == 0 ? kernel.getRows(op.getSource())
                             : op.getSource().getType().getDimSize(axis));
  }

  Val emitValue(ReceiveBoundOp op) { return toIndex(kernel.getRows(op)); }

  Val emitValue(tensor::ExtractOp op) {
    Vals indices;
    unsigned laneAxes = 0;
    for (auto [axis, index] : llvm::enumerate(op.getIndices())) {
      bool spansLanes =
          position.lanes > 1 && isLoopIndex(index, position.laneLoop);
      laneAxes |= unsigned(spansLanes) << axis;
      indices.push_back(spansLanes ? position.indices[position.laneLoop]
                                   : get(index));
    }
    return kernel.getTensor(op.getTensor())
        .load(indices, laneAxes, position.lanes);
  }

  Val emitValue(CheckIndexOp op) {
    Val index = kb.i64(get(op.getIndex()));
    Val isBad = (index < -1) | (index >= kb.i64(get(op.getBound())));
    kb.when(isBad, [&] {
      kernel.raise(op.getKind() == IndexKind::Expert ? MoeAbiFaultExpertId
                                                     : MoeAbiFaultSlot,
                   index);
    });
    return select(isBad, -1, kb.i32(index));
  }

  Vals emitBranch(scf::IfOp op) {
    return kb.choose(
        get(op.getCondition()), [&] { return emit(*op.thenBlock(), {}); },
        [&] { return op.elseBlock() ? emit(*op.elseBlock(), {}) : Vals(); });
  }

  Vals emitLoop(scf::ForOp op) {
    Vals bounds = get(op->getOperands().take_front(3));
    return kb.loop({bounds[0], bounds[1], bounds[2]},
                   getWithAllLanes(op.getInitArgs()),
                   [&](Val index, Vals arguments) {
                     arguments.insert(arguments.begin(),
                                      kb.convert(index, bounds[0].getType()));
                     return emit(*op.getBody(), arguments);
                   });
  }

  Kernel &kernel;
  KernelBuilder &kb;
  const Position &position;
  llvm::DenseMap<Value, Val> values;
};
} // namespace

Vals moe::emitBody(Kernel &kernel, Block &body, ArrayRef<Val> arguments,
                   const Position &position) {
  return BodyEmitter(kernel, position).emit(body, arguments);
}

Position moe::getEpiloguePosition(Kernel &kernel, MatmulStageOp op,
                                  const OutputPlace &place, int lanes) {
  Val source = 0;
  if (op.getSources())
    source = kernel.getTensor(op.getSources()).load(place.row);
  return {{place.row, place.column, place.expert, source / op.getK(),
           source % op.getK()},
          MatmulStageOp::Column,
          lanes};
}

Vals moe::emitEpilogue(Kernel &kernel, MatmulStageOp op, ArrayRef<Val> sums,
                       const OutputPlace &place) {
  Position position =
      getEpiloguePosition(kernel, op, place, sums.front().getLanes());
  Vals arguments(sums);
  for (auto [input, map] :
       llvm::zip_equal(op.getIns(), op.getIndexingMapsArray()))
    arguments.push_back(position.load(kernel.getTensor(input), map));
  return emitBody(kernel, *op.getBody(), arguments, position);
}

void moe::storeElements(Kernel &kernel, MatmulStageOp op, ArrayRef<Val> yielded,
                        const OutputPlace &place) {
  using Output = MatmulStageOp::Output;
  for (const Output &output : op.getOutputs()) {
    if (output.kind == Output::RowSums)
      continue;
    TensorRef result = kernel.getTensor(output.tensor);
    ArrayRef<Val> values =
        yielded.slice(output.firstValue, output.countValues());
    if (output.kind == Output::Whole || !op.getInterleaved()) {
      for (auto [part, value] : llvm::enumerate(values))
        result.store({place.row, place.column + part * op.getWidth()}, value);
      continue;
    }
    int lanes = values[0].getLanes();
    result.store({place.row, place.column * 2},
                 lanes == 1 ? kernel.kb.fromLanes(values)
                            : kernel.kb.shuffle(values[0], values[1], 2 * lanes,
                                                [&](int i) {
                                                  return i % 2 * lanes + i / 2;
                                                }));
  }
}

Ptr moe::getLhsRow(Kernel &kernel, MatmulStageOp op, Val row) {
  if (op.getSources())
    row = kernel.getTensor(op.getSources()).load(row) / op.getK();
  return kernel.getTensor(op.getLhs()).at(row);
}

Ptr moe::getFactorRow(Kernel &kernel, OuterProductOp op, Side side, Val row) {
  if (op.gathers(side))
    row = kernel.getTensor(op.getSources()).load(row) / op.getK();
  return kernel.getTensor(op.getFactor(side)).at(row);
}
