// Registers the dialect, and holds the code generated for its ops.

#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "mlir/Transforms/InliningUtils.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace moe;

#include "moe/Dialect/MoEDialect.cpp.inc"
#include "moe/Dialect/MoEEnums.cpp.inc"

/// The counts' type follows from the weights', so the assembly leaves it out.
static ParseResult parseCountsType(OpAsmParser &parser, Type weights,
                                   Type &counts) {
  auto type = cast<RankedTensorType>(weights);
  if (type.getRank() != 3 || !type.hasStaticShape())
    return parser.emitError(parser.getNameLoc(),
                            "expects 3-D weights with static sizes, but got ")
           << type;
  counts = RankedTensorType::get(type.getDimSize(0),
                                 parser.getBuilder().getI32Type());
  return success();
}

static void printCountsType(OpAsmPrinter &, Operation *, Type, Type) {}

static ParseResult parseExtras(OpAsmParser &parser, ArrayAttr &extras) {
  SmallVector<int32_t> kinds;
  auto parseKind = [&]() -> ParseResult {
    SMLoc loc = parser.getCurrentLocation();
    StringRef name;
    if (parser.parseKeyword(&name))
      return failure();
    std::optional<Extra> kind = symbolizeExtra(name);
    if (!kind) {
      InFlightDiagnostic error =
          parser.emitError(loc, "a gate cannot return '");
      error << name << "', but only ";
      llvm::interleaveComma(
          llvm::seq_inclusive(0u, getMaxEnumValForExtra()), error,
          [&](unsigned known) { error << stringifyEnum(Extra(known)); });
      return error;
    }
    kinds.push_back(int32_t(*kind));
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Paren, parseKind))
    return failure();
  extras = parser.getBuilder().getI32ArrayAttr(kinds);
  return success();
}

static void printExtras(OpAsmPrinter &printer, GateOp op, ArrayAttr) {
  printer << '(';
  llvm::interleaveComma(op.getExtraKinds(), printer,
                        [&](Extra kind) { printer << stringifyEnum(kind); });
  printer << ')';
}

#define GET_ATTRDEF_CLASSES
#include "moe/Dialect/MoEAttributes.cpp.inc"

#define GET_OP_CLASSES
#include "moe/Dialect/MoEOps.cpp.inc"

namespace {
struct Inliner : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;
  bool isLegalToInline(Operation *, Region *, bool, IRMapping &) const final {
    return true;
  }
};
} // namespace

void MoEDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "moe/Dialect/MoEOps.cpp.inc"
      >();
  addAttributes<
#define GET_ATTRDEF_LIST
#include "moe/Dialect/MoEAttributes.cpp.inc"
      >();
  addInterfaces<Inliner>();
}

static LogicalResult verifyName(Operation *op, NamedAttribute attribute) {
  auto name = dyn_cast<StringAttr>(attribute.getValue());
  if (!name || name.empty() || name.getValue().contains('\0') ||
      !llvm::json::isUTF8(name.getValue()))
    return op->emitOpError("expects 'moe.name' to be UTF-8 text, but got ")
           << attribute.getValue();
  return success();
}

static InFlightDiagnostic refuse(Operation *op, NamedAttribute attribute,
                                 StringRef expected) {
  InFlightDiagnostic error = op->emitOpError("expects '");
  error << attribute.getName().getValue() << "' to be " << expected
        << ", but got " << attribute.getValue();
  return error;
}

static LogicalResult verifyPlacement(Operation *op, NamedAttribute attribute,
                                     RankedTensorType type) {
  auto placement = dyn_cast<PlacementAttr>(attribute.getValue());
  if (!placement || !type)
    return refuse(op, attribute, "a #moe.placement of a ranked tensor");
  auto canCut = [&](std::optional<unsigned> axis, int64_t blocks) {
    return !axis || (*axis < type.getRank() && !type.isDynamicDim(*axis) &&
                     type.getDimSize(*axis) % blocks == 0);
  };
  bool isSeed = type.getShape() == ArrayRef<int64_t>{2} &&
                type.getElementType().isInteger(64);
  if (!canCut(placement.getExpertAxis(), 1) ||
      !canCut(placement.getTensorAxis(), placement.getBlocks()) ||
      (placement.getKind() == Holding::Tokens && type.getRank() == 0) ||
      (placement.getKind() == Holding::Seed && !isSeed))
    return op->emitOpError("cannot place ") << type << " as " << placement;
  return success();
}

/// An attribute of an argument or a result, whose type is `type` if known.
static LogicalResult
verifyTensorAttribute(Operation *op, NamedAttribute attribute, Type type) {
  if (attribute.getName() == MoEDialect::nameAttrName)
    return verifyName(op, attribute);
  if (attribute.getName() == MoEDialect::placementAttrName)
    return verifyPlacement(op, attribute,
                           dyn_cast_or_null<RankedTensorType>(type));
  if (attribute.getName() != MoEDialect::maxRowsAttrName)
    return op->emitOpError("has the unknown attribute ") << attribute.getName();
  auto rows = dyn_cast<IntegerAttr>(attribute.getValue());
  if (!rows || !rows.getType().isSignlessInteger(64) || rows.getInt() < 0)
    return refuse(op, attribute, "an i64 that is not negative");
  return success();
}

LogicalResult MoEDialect::verifyRegionArgAttribute(Operation *op, unsigned,
                                                   unsigned index,
                                                   NamedAttribute attribute) {
  auto function = dyn_cast<FunctionOpInterface>(op);
  return verifyTensorAttribute(
      op, attribute, function ? function.getArgumentTypes()[index] : Type());
}

LogicalResult
MoEDialect::verifyRegionResultAttribute(Operation *op, unsigned, unsigned index,
                                        NamedAttribute attribute) {
  auto function = dyn_cast<FunctionOpInterface>(op);
  return verifyTensorAttribute(
      op, attribute, function ? function.getResultTypes()[index] : Type());
}

LogicalResult MoEDialect::verifyOperationAttribute(Operation *op,
                                                   NamedAttribute attribute) {
  if (attribute.getName() == gridAttrName &&
      !isa<GridAttr>(attribute.getValue()))
    return refuse(op, attribute, "a #moe.grid");
  if (attribute.getName() == pipelineAttrName &&
      !isa<PipelineAttr>(attribute.getValue()))
    return refuse(op, attribute, "a #moe.pipeline");
  return success();
}
