// Each op's rule for which axes of its tensors are the same dimension.

#include "Dimension.h"

#include "moe/Transforms/Extent.h"
#include "moe/Transforms/Passes.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace moe;

static Passage refuse() { return {{}, Hindrance::NeedsAll}; }

/// Joins the lists that hold `axis`, which have its blocks then. An absent
/// operand may stand in a list.
static Passage select(Axis axis, ArrayRef<Passage> lists) {
  Passage joined;
  for (const Passage &list : lists) {
    if (!llvm::is_contained(list.sameAxes, Axis{axis.tensor, axis.number}))
      continue;
    joined.hindrance = std::max(joined.hindrance, list.hindrance);
    for (Axis same : list.sameAxes)
      if (same.tensor)
        joined.sameAxes.push_back({same.tensor, same.number, axis.blocks});
  }
  return joined.sameAxes.empty() ? refuse() : joined;
}

/// A list for each loop, and one of the axes that no single loop runs along.
static SmallVector<Passage> listLoops(linalg::LinalgOp op) {
  SmallVector<Passage> lists(op.getNumLoops());
  Passage &others = lists.emplace_back(refuse());
  for (OpOperand &operand : op->getOpOperands()) {
    AffineMap map = op.getMatchingIndexingMap(&operand);
    bool isInit = op.isDpsInit(&operand);
    for (auto [number, index] : llvm::enumerate(map.getResults())) {
      auto loop = dyn_cast<AffineDimExpr>(index);
      Passage &list = loop ? lists[loop.getPosition()] : others;
      list.sameAxes.push_back({operand.get(), unsigned(number)});
      if (isInit && op.hasPureTensorSemantics())
        list.sameAxes.push_back(
            {op.getTiedOpResult(&operand), unsigned(number)});
    }
    for (unsigned each = 0; each < op.getNumLoops(); ++each) {
      bool isPlain =
          map.getResultPosition(getAffineDimExpr(each, op.getContext()))
              .has_value();
      Hindrance &hindrance = lists[each].hindrance;
      if (!isPlain && map.isFunctionOfDim(each))
        hindrance = Hindrance::NeedsAll;
      else if (!isPlain && isInit)
        hindrance = std::max(hindrance, Hindrance::Reduces);
    }
  }
  op->walk([&](Operation *inner) {
    if (auto position = dyn_cast<linalg::IndexOp>(inner);
        position &&
        !llvm::all_of(position->getUsers(), llvm::IsaPred<tensor::ExtractOp>))
      lists[position.getDim()].hindrance = Hindrance::ReadsPosition;
    if (auto lookup = dyn_cast<tensor::ExtractOp>(inner))
      for (auto [number, index] : llvm::enumerate(lookup.getIndices())) {
        auto position = index.getDefiningOp<linalg::IndexOp>();
        Passage &list = position ? lists[position.getDim()] : others;
        list.sameAxes.push_back({lookup.getTensor(), unsigned(number)});
      }
  });
  return lists;
}

static Passage followLoops(linalg::LinalgOp op, Axis axis) {
  SmallVector<Passage> lists = listLoops(op);
  // The others have nothing to do with each other.
  llvm::erase_if(lists.back().sameAxes,
                 [&](Axis other) { return other.tensor != axis.tensor; });
  return select(axis, lists);
}

static Passage followProduct(ExpertMatmulOp op, Axis axis) {
  Value rows = op.getRows(), weights = op.getWeights(), bias = op.getBias();
  Value result = op.getResult();
  unsigned width = getWidthAxis(op.getLayout(), 3);
  unsigned depth = getDepthAxis(op.getLayout(), 3);
  return select(axis, {{{{rows, 0}, {result, 0}}},
                       {{{weights, 0}, {bias, 0}}},
                       {{{weights, width}, {bias, 1}, {result, 1}}},
                       {{{rows, 1}, {weights, depth}}, Hindrance::Reduces}});
}

SmallVector<unsigned> moe::getKeptAxes(tensor::ExtractSliceOp op) {
  llvm::SmallBitVector dropped = op.getDroppedDims();
  return llvm::filter_to_vector(
      llvm::seq<unsigned>(dropped.size()),
      [&](unsigned number) { return !dropped[number]; });
}

/// A slice has to take whole blocks, or every n-th element of them.
static Passage followSlice(tensor::ExtractSliceOp op, Axis axis) {
  SmallVector<unsigned> kept = getKeptAxes(op);
  bool isSource = axis.tensor == op.getSource();
  Axis source{op.getSource(), isSource ? axis.number : kept[axis.number]};
  Axis result{op.getResult(),
              unsigned(llvm::find(kept, source.number) - kept.begin())};
  int64_t offset = op.getStaticOffsets()[source.number];
  int64_t stride = op.getStaticStrides()[source.number];
  if (result.number == kept.size() || offset < 0 || stride < 1)
    return refuse();
  if (source.getSize() <= 0 || result.getSize() <= 0)
    return source.number == 0 && offset == 0 && stride == 1 &&
                   haveSameRows(source.tensor, result.tensor)
               ? select(axis, {{{source, result}}})
               : refuse();
  int64_t span = result.getSize() * stride;
  int64_t length = (isSource ? source.getSize() : span) / axis.blocks;
  if (length == 0 || source.getSize() % length != 0 || span % length != 0 ||
      length % stride != 0 || offset % length >= stride)
    return refuse();
  source.blocks = source.getSize() / length;
  result.blocks = span / length;
  return {{source, result}};
}

/// The axes before one in its group count its blocks.
static Passage followReshape(Value collapsed, Value expanded,
                             ArrayRef<ReassociationIndices> groups, Axis axis) {
  ArrayRef<int64_t> shape = cast<ShapedType>(expanded.getType()).getShape();
  if (axis.tensor == collapsed) {
    Axis part{expanded, unsigned(groups[axis.number].front()), axis.blocks};
    bool isSingle = axis.getSize() == axis.blocks;
    for (; !isSingle && part.number < groups[axis.number].back() &&
           part.getSize() > 0 && part.blocks % part.getSize() == 0;
         ++part.number)
      part.blocks /= part.getSize();
    return part.getSize() % part.blocks == 0 ? Passage{{part}} : refuse();
  }
  for (auto [number, group] : llvm::enumerate(groups)) {
    if (axis.number > group.back())
      continue;
    ArrayRef<int64_t> before =
        shape.take_front(axis.number).drop_front(group.front());
    if (llvm::any_of(before, [](int64_t size) { return size <= 0; }))
      break;
    return {{{collapsed, unsigned(number),
              axis.blocks * ShapedType::getNumElements(before)}}};
  }
  return refuse();
}

Passage moe::followAxis(Operation *op, Axis axis) {
  return llvm::TypeSwitch<Operation *, Passage>(op)
      .Case([&](linalg::LinalgOp op) { return followLoops(op, axis); })
      .Case([&](ExpertMatmulOp op) { return followProduct(op, axis); })
      .Case([&](GatherOp op) {
        return select(axis, {{{{op.getResult(), 0}}},
                             {{{op.getX(), 0}, {op.getWeights(), 0}}}});
      })
      .Case([&](CombineOp op) {
        return select(axis, {{{{op.getRows(), 0}}},
                             {{{op.getSlots(), 0},
                               {op.getWeights(), 0},
                               {op.getResult(), 0}}}});
      })
      .Case([&](RouteOp op) {
        return select(axis, {{{{op.getIds(), 0}, {op.getSlots(), 0}},
                              Hindrance::NeedsAll}});
      })
      .Case([&](TopKOp op) {
        return select(axis, {{{{op.getKeys(), 0}, {op.getIds(), 0}}}});
      })
      .Case([&](tensor::ExtractSliceOp op) { return followSlice(op, axis); })
      .Case([&](tensor::ExpandShapeOp op) {
        return followReshape(op.getSrc(), op.getResult(),
                             op.getReassociationIndices(), axis);
      })
      .Case([&](tensor::CollapseShapeOp op) {
        return followReshape(op.getResult(), op.getSrc(),
                             op.getReassociationIndices(), axis);
      })
      .Case<tensor::CastOp, DetachOp, FanOutOp, AllReduceOp>([&](auto) {
        return select(axis, {{{{op->getOperand(0), axis.number},
                               {op->getResult(0), axis.number}}}});
      })
      .Case<tensor::EmptyOp, tensor::DimOp>([](auto) { return Passage(); })
      .Default(refuse());
}
