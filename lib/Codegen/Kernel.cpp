// Passes tensors from the host to a kernel, and addresses their elements.

#include "Kernel.h"
#include "moe/Transforms/Views.h"

#include "mlir/IR/Matchers.h"
#include "llvm/Support/FormatVariadic.h"

#include <numeric>

using namespace mlir;
using namespace moe;

Ptr TensorRef::at(ArrayRef<Val> indices) const {
  KernelBuilder &kb = data.address.getBuilder();
  Val offset = 0;
  for (auto [axis, index] : llvm::enumerate(indices))
    offset = offset + kb.i64(index) * (axis == 0 ? rowStride : strides[axis]);
  return data + offset;
}

int64_t TensorRef::getAlignment(int64_t lanes) const {
  int64_t elements = lanes;
  for (int64_t stride : ArrayRef(strides).drop_back())
    elements = std::gcd(elements, stride);
  return std::gcd(alignment, elements * sizeOf(data.element));
}

Val TensorRef::load(ArrayRef<Val> indices, unsigned laneAxes, int lanes) const {
  if (splat)
    return *splat;
  Ptr first = at(indices);
  if (laneAxes == 0 || lanes == 1)
    return first.load();
  if (laneAxes == 1u << (shape.size() - 1) && shape.size() > 1 &&
      strides.back() == 1)
    return first.load(lanes, getAlignment(lanes));
  Val stride = laneAxes & 1 ? rowStride : 0;
  for (size_t axis = 1; axis < shape.size(); ++axis)
    if (laneAxes >> axis & 1)
      stride = stride + strides[axis];
  if (std::optional<int64_t> known = stride.getConstant())
    return *known == 1 && shape.size() == 1
               ? first.load(lanes, getAlignment(lanes))
               : first.loadStrided(lanes, *known);
  Vals scalars;
  for (int i = 0; i < lanes; ++i)
    scalars.push_back((first + stride * i).load());
  return first.address.getBuilder().fromLanes(scalars);
}

void TensorRef::store(ArrayRef<Val> indices, Val value) const {
  at(indices).store(value,
                    value.getLanes() == 1 ? 1 : getAlignment(value.getLanes()));
}

static std::string nameKernel(ModuleOp module, Operation *stage,
                              StringRef role) {
  return llvm::formatv("{0}{1}{2}_{3}", stage->getName().stripDialect(),
                       role.empty() ? "" : "_", role,
                       module.getBody()->getOperations().size());
}

Kernel::Kernel(Host &host, ModuleOp module, Operation *stage, StringRef role,
               ArrayRef<Type> parameters, Memory memory)
    : host(host), kb(module, stage->getLoc(), nameKernel(module, stage, role),
                     parameters, memory.integerBits),
      memory(memory) {}

template <typename Emit>
auto Kernel::atEntry(Emit emit) {
  OpBuilder::InsertionGuard guard(kb);
  if (!prologueEnd) {
    // An op that nothing uses marks the place.
    kb.setInsertionPointToStart(&kb.getFunction().front());
    prologueEnd = Value(kb.i64(0)).getDefiningOp();
  }
  kb.setInsertionPoint(prologueEnd);
  return emit();
}

Val Kernel::pass(Val hostValue) {
  if (std::optional<int64_t> known = hostValue.getConstant())
    return atEntry([&] { return kb.i64(*known); });
  arguments.push_back(host.kb.i64(hostValue));
  return atEntry([&] { return receive(arguments.size() - 1); });
}

Ptr Kernel::pass(Ptr hostPointer) {
  Val address = pass(host.kb.toInteger(hostPointer));
  return atEntry([&] {
    return kb.toPointer(address, hostPointer.element, memory.addressSpace);
  });
}

Ptr Kernel::storeArguments() {
  Ptr array = host.kb.allocate(host.kb.getI64Type(), getNumArguments());
  for (auto [number, argument] : llvm::enumerate(arguments))
    (array + number).store(argument);
  return array;
}

Val Kernel::getRows(Value tensor) {
  Extent rows = *moe::getRows(tensor);
  if (rows.isStatic())
    return kb.i64(rows.times);
  auto [entry, isNew] = argumentRows.try_emplace(rows.argument);
  if (isNew)
    entry->second = pass(host.getRows(Extent{.argument = rows.argument}));
  return entry->second * rows.times;
}

Ptr Kernel::defineConstant(DenseElementsAttr elements) {
  Type element = elements.getElementType();
  if (element.isInteger(1))
    elements = elements.mapValues(kb.getI8Type(),
                                  [](const APInt &bit) { return bit.zext(8); });
  int64_t count = elements.getNumElements();
  auto builder = OpBuilder::atBlockBegin(kb.getModule().getBody());
  auto global = LLVM::GlobalOp::create(
      builder, kb.getLoc(),
      LLVM::LLVMArrayType::get(elements.getElementType(), count),
      /*isConstant=*/true, LLVM::Linkage::Internal,
      (kb.getFunction().getName() + "_constant" + Twine(roots.size())).str(),
      elements.reshape(elements.getType().clone(ArrayRef(count))),
      MOE_ABI_ALIGNMENT, memory.addressSpace);
  return atEntry(
      [&] { return Ptr{kb.make<LLVM::AddressOfOp>(global), element}; });
}

Kernel::Root Kernel::getRoot(Value root) {
  if (auto known = roots.find(root); known != roots.end())
    return known->second;
  Root found;
  if (DenseElementsAttr elements; matchPattern(root, m_Constant(&elements)))
    found.data = defineConstant(elements);
  else
    found.data = pass(host.getData(root));
  if (auto argument = dyn_cast<BlockArgument>(root);
      argument && !cast<ShapedType>(root.getType()).hasStaticShape())
    found.rowStride = pass(host.getRowStride(argument));
  return roots[root] = found;
}

void Kernel::bindToResult(Value root, Value result) {
  Root found = getRoot(result);
  roots[root] = found;
}

void Kernel::bindToRow(Value root, Ptr memory) { roots[root] = {memory, 0}; }

TensorRef Kernel::getTensor(Value tensor) {
  TensorRef ref;
  ref.shape = cast<RankedTensorType>(tensor.getType()).getShape();
  if (TypedAttr value = getSplatValue(tensor)) {
    ref.splat = atEntry([&] { return kb.constant(value); });
    return ref;
  }
  StridedView view = *resolveView(tensor);
  Root root = getRoot(view.root);
  ref.data = root.data + view.offset;
  ref.strides = view.strides;
  if (!view.strides.empty())
    ref.rowStride = root.rowStride.value_or(view.strides.front());
  ref.alignment =
      std::gcd(memory.alignment, view.offset * sizeOf(ref.data.element));
  return ref;
}

void Kernel::raise(MoeAbiFaultKind kind, Val value) {
  Ptr faults =
      pass(Ptr{host.getPointer(offsetof(MoeAbiCall, faults)), kb.getI64Type()});
  Ptr fault = faults.plusBytes(kind * sizeof(MoeAbiFault));
  fault.plusBytes(offsetof(MoeAbiFault, value)).store(value);
  fault.plusBytes(offsetof(MoeAbiFault, raised)).store(1);
}

Val Kernel::checkCount(Val count, Val left) {
  Val isBad = (count < 0) | (count > left);
  kb.when(isBad, [&] { raise(MoeAbiFaultCount, count); });
  return select(isBad, 0, count);
}
