// Emits the upstream ops of a layer.

#include "LayerBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;
using namespace moe;
using namespace moe::importer;

static RankedTensorType typeOf(Value tensor) {
  return cast<RankedTensorType>(tensor.getType());
}

LayerBuilder::LayerBuilder(ModuleOp module)
    : OpBuilder(module.getBodyRegion()) {
  function = func::FuncOp::create(*this, getUnknownLoc(), "layer",
                                  getFunctionType({}, {}));
  setInsertionPointToStart(function.addEntryBlock());
}

DictionaryAttr LayerBuilder::bindTo(StringRef tensor) {
  return getDictionaryAttr(
      getNamedAttr(MoEDialect::nameAttrName, getStringAttr(tensor)));
}

void LayerBuilder::addResult(StringRef name, Value value) {
  results.push_back(value);
  resultAttrs.push_back(bindTo(name));
}

void LayerBuilder::finish() {
  results.front().setLoc(named("y"));
  func::ReturnOp::create(*this, getUnknownLoc(), results);
  function.setType(getFunctionType(function.front().getArgumentTypes(),
                                   ValueRange(results)));
  function.setAllArgAttrs(argumentAttrs);
  function.setAllResultAttrs(resultAttrs);

  // Sizes and constants were emitted wherever they were needed.
  IRRewriter rewriter(getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, function);
}

Location LayerBuilder::named(const Twine &name) {
  return NameLoc::get(getStringAttr(name));
}

Type LayerBuilder::getElementType(DType dtype) {
  if (dtype == DType::F32)
    return getF32Type();
  return dtype == DType::BF16 ? getBF16Type() : getF16Type();
}

Value LayerBuilder::addArgument(const Twine &name, const Weight &weight) {
  argumentAttrs.push_back(bindTo(weight.name));
  return function.front().addArgument(
      RankedTensorType::get(weight.shape, getElementType(weight.dtype)),
      named(name));
}

Value LayerBuilder::countRows(Value rows) {
  // Going back to the rows' origin lets equal counts be one value.
  while (Operation *op = rows.getDefiningOp()) {
    if (isa<DispatchOp>(op))
      break;
    rows = isa<CombineOp>(op) ? function.getArgument(0) : op->getOperand(0);
  }
  Value axis = arith::ConstantIndexOp::create(*this, getUnknownLoc(), 0);
  return tensor::DimOp::create(
      *this, named(isa<BlockArgument>(rows) ? "tokens" : "routes"), rows, axis);
}

Value LayerBuilder::constant(double value) {
  return arith::ConstantOp::create(*this, getUnknownLoc(),
                                   getF32FloatAttr(value));
}

Value LayerBuilder::project(const Twine &name, Value rows, Value matrix) {
  auto type = RankedTensorType::get(
      {ShapedType::kDynamic, typeOf(matrix).getDimSize(0)}, getF32Type());
  Value count = countRows(rows);
  Value zero = constant(0);
  zero.setLoc(named("zero"));
  Value zeros = tensor::SplatOp::create(*this, named("zeros"), zero, type,
                                        ValueRange(count));
  AffineExpr row, out, in;
  bindDims(getContext(), row, out, in);
  SmallVector<AffineExpr, 4> indices[] = {{row, in}, {out, in}, {row, out}};
  ArrayAttr maps = getAffineMapArrayAttr(
      AffineMap::inferFromExprList(indices, getContext()));
  return linalg::ContractOp::create(*this, named(name), TypeRange{type},
                                    ValueRange{rows, matrix}, ValueRange(zeros),
                                    maps)
      .getResult(0);
}

Value LayerBuilder::sliceColumns(const Twine &name, Value rows, int64_t first,
                                 int64_t width, int64_t stride) {
  SmallVector<OpFoldResult> offsets = {getIndexAttr(0), getIndexAttr(first)},
                            sizes = {countRows(rows), getIndexAttr(width)},
                            strides = {getIndexAttr(1), getIndexAttr(stride)};
  return tensor::ExtractSliceOp::create(*this, named(name), rows, offsets,
                                        sizes, strides);
}

Value LayerBuilder::elementwise(const Twine &name, ArrayRef<Value> operands,
                                Type element, Formula formula) {
  auto emitBody = [&](OpBuilder &body, Location, ValueRange elements) {
    InsertionGuard guard(*this);
    setInsertionPointToEnd(body.getInsertionBlock());
    SmallVector<Value> wide;
    for (Value value : elements.take_front(operands.size()))
      wide.push_back(value.getType().isF32()
                         ? value
                         : apply<arith::ExtFOp>(getF32Type(), value));
    Value result = formula(wide);
    if (!element.isF32())
      result = apply<arith::TruncFOp>(element, result);
    linalg::YieldOp::create(*this, getUnknownLoc(), result);
  };

  RankedTensorType type = typeOf(operands.front()).clone(element);
  Value init = tensor::EmptyOp::create(*this, named("empty"), type,
                                       ValueRange(countRows(operands.front())));
  AffineExpr row, column;
  bindDims(getContext(), row, column);
  SmallVector<AffineMap> maps;
  for (Value operand : operands) {
    SmallVector<AffineExpr> indices = {row, column};
    if (typeOf(operand).getRank() == 1)
      indices = {column};
    else if (typeOf(operand).getShape() != type.getShape())
      indices = {row, getAffineConstantExpr(0)};
    maps.push_back(AffineMap::get(2, 0, indices, getContext()));
  }
  maps.push_back(getMultiDimIdentityMap(2));

  Operation *op;
  if (llvm::all_equal(maps))
    op =
        linalg::MapOp::create(*this, getUnknownLoc(), operands, init, emitBody);
  else
    op = linalg::GenericOp::create(
        *this, getUnknownLoc(), type, operands, init, maps,
        {utils::IteratorType::parallel, utils::IteratorType::parallel},
        emitBody);
  op->setLoc(named(name));
  return op->getResult(0);
}
