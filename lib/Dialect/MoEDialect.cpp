// Registers the dialect, and holds the code generated for its ops.

#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Builders.h"
#include "mlir/Transforms/InliningUtils.h"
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
  addInterfaces<Inliner>();
}

static LogicalResult verifyName(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() != MoEDialect::nameAttrName)
    return op->emitOpError("has the unknown attribute ") << attribute.getName();
  auto name = dyn_cast<StringAttr>(attribute.getValue());
  if (!name || name.empty() || name.getValue().contains('\0') ||
      !llvm::json::isUTF8(name.getValue()))
    return op->emitOpError("expects 'moe.name' to be UTF-8 text, but got ")
           << attribute.getValue();
  return success();
}

LogicalResult MoEDialect::verifyRegionArgAttribute(Operation *op, unsigned,
                                                   unsigned,
                                                   NamedAttribute attribute) {
  return verifyName(op, attribute);
}

LogicalResult
MoEDialect::verifyRegionResultAttribute(Operation *op, unsigned, unsigned,
                                        NamedAttribute attribute) {
  return verifyName(op, attribute);
}
