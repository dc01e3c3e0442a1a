// Builds the `nvvm` ops for those instructions.

#include "Instructions.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

static constexpr int allThreads = -1;

Val nvidia::getThreadIndex(KernelBuilder &kb) {
  return kb.make<NVVM::ThreadIdXOp>(kb.getI32Type());
}

Val nvidia::getBlockIndex(KernelBuilder &kb) {
  return kb.make<NVVM::BlockIdXOp>(kb.getI32Type());
}

Val nvidia::getBlockCount(KernelBuilder &kb) {
  return kb.make<NVVM::GridDimXOp>(kb.getI32Type());
}

Vals nvidia::inlinePtx(KernelBuilder &kb, StringRef text, StringRef constraints,
                       ArrayRef<Val> operands, Type result) {
  return kb.wrap(LLVM::InlineAsmOp::create(
                     kb, result, kb.materialize(operands), text, constraints,
                     /*has_side_effects=*/true, /*is_align_stack=*/false,
                     LLVM::TailCallKind::None, LLVM::AsmDialectAttr(),
                     ArrayAttr())
                     ->getResults());
}

Vals nvidia::pin(ArrayRef<Val> words) {
  return llvm::map_to_vector(words, [](Val word) {
    Type type = word.getType();
    return inlinePtx(word.getBuilder(), "", type.isF32() ? "=f,0" : "=r,0",
                     word, type)[0];
  });
}

void nvidia::keepLoadsAbove(KernelBuilder &kb) {
  NVVM::SyncWarpOp::create(
      kb, Value(kb.intrinsic("llvm.nvvm.activemask", kb.getI32Type(), {})[0]));
}

void nvidia::synchronizeBlock(KernelBuilder &kb) {
  NVVM::Barrier0Op::create(kb);
}

/// Exchanges a scalar of any type between threads, 32 bits at a time.
static Val shuffle(KernelBuilder &kb, Val value, NVVM::ShflKind kind,
                   int distance) {
  Type type = value.getType(), word = kb.getI32Type();
  if (sizeOf(type) < 4)
    return kb.convert(
        shuffle(kb, isa<FloatType>(type) ? kb.f32(value) : kb.i32(value), kind,
                distance),
        type);
  Value mask = kb.i32(allThreads), offset = kb.i32(distance);
  Value edge = kb.i32(kind == NVVM::ShflKind::up ? 0 : warpSize - 1);
  Val words = kb.bitcast(value, word);
  Vals moved;
  for (int i = 0; i < words.getLanes(); ++i)
    moved.push_back(kb.make<NVVM::ShflOp>(word, mask, Value(kb.lane(words, i)),
                                          offset, edge, kind, UnitAttr()));
  return kb.bitcast(kb.fromLanes(moved), type);
}

Val nvidia::getWarpIndex(KernelBuilder &kb) {
  return shuffle(kb, getThreadIndex(kb) / warpSize, NVVM::ShflKind::idx, 0);
}

/// Reduces an i32 over the warp in one instruction.
static Val reduceWord(Val word, NVVM::ReduxKind kind) {
  KernelBuilder &kb = word.getBuilder();
  return kb.make<NVVM::ReduxOp>(word.getType(), Value(word), kind,
                                Value(kb.i32(allThreads)));
}

Warp::Warp(KernelBuilder &kb) : kb(kb) {
  lanes = 8; // 16 bytes of bf16.
  threads = warpSize;
  thread = getThreadIndex(kb) % warpSize;
}

Val Warp::reduceFirst(int count, Val value, Combiner combine) const {
  for (int distance = int(llvm::PowerOf2Ceil(count)) / 2; distance > 0;
       distance /= 2)
    value = combine(value, exchange(value, distance));
  return value;
}

Val Warp::maximum(Val value) const {
  Type type = value.getType();
  if (type.isInteger(32))
    return reduceWord(value, NVVM::ReduxKind::MAX);
  if (type.isInteger(64)) {
    Val high = kb.i32(value >> 32), best = maximum(high);
    Val low = reduceWord(select(equal(high, best), kb.i32(value), 0),
                         NVVM::ReduxKind::UMAX);
    return (kb.i64(best) << 32) | (kb.i64(low) & UINT32_MAX);
  }
  if (type.isF32()) {
    Val sortable = flipNegative(kb.bitcast(value, kb.getI32Type()));
    Val best = maximum(select(equal(value, value), sortable, INT32_MAX));
    return kb.bitcast(flipNegative(best), type);
  }
  return reduce(value, [](Val a, Val b) { return max(a, b); });
}

void Warp::synchronize() const {
  NVVM::SyncWarpOp::create(kb, Value(kb.i32(allThreads)));
}

Val Warp::sum(Val value) const {
  if (value.getType().isInteger(32))
    return reduceWord(value, NVVM::ReduxKind::ADD);
  return reduce(value, [](Val a, Val b) { return a + b; });
}

Val Warp::exchange(Val value, int mask) const {
  return shuffle(kb, value, NVVM::ShflKind::bfly, mask);
}

Val Warp::sumBefore(Val value) const {
  Val total = value;
  for (int distance = 1; distance < warpSize; distance *= 2) {
    Val earlier = shuffle(kb, total, NVVM::ShflKind::up, distance);
    total = total + select(thread >= distance, earlier, 0);
  }
  return total - value;
}

Val Warp::ballot(Val condition) const {
  return kb.make<NVVM::VoteSyncOp>(kb.getI32Type(), Value(kb.i32(allThreads)),
                                   Value(condition),
                                   NVVM::VoteSyncKind::ballot);
}

Val Warp::match(Val value) const {
  return kb.make<NVVM::MatchSyncOp>(kb.getI32Type(), Value(kb.i32(allThreads)),
                                    Value(value), NVVM::MatchSyncKind::any);
}

Val Warp::countBefore(Val mask) const {
  return kb.make<math::CtPopOp>(Value(mask & ((kb.i32(1) << thread) - 1)));
}

Val Warp::isLast(Val mask) const {
  return equal(mask & (kb.i32(-2) << thread), 0);
}

Val nvidia::incrementAtomically(Ptr counter) {
  KernelBuilder &kb = counter.address.getBuilder();
  return kb.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::add,
                                    Value(counter.address), Value(kb.i32(1)),
                                    LLVM::AtomicOrdering::monotonic);
}

void nvidia::prefetch(Ptr from) {
  from.address.getBuilder().intrinsic("llvm.nvvm.prefetch.global.L2", {},
                                      from.address);
}

void nvidia::copyAsync(Ptr to, Ptr from, int bytes, Val valid) {
  KernelBuilder &kb = to.address.getBuilder();
  // Only 16-byte copies can bypass L1.
  auto cache = bytes == 16 ? NVVM::LoadCacheModifierKind::CG
                           : NVVM::LoadCacheModifierKind::CA;
  Value read =
      valid.getConstant() ? Value() : Value(kb.i32(select(valid, bytes, 0)));
  NVVM::CpAsyncOp::create(kb, to.address, from.address, bytes, cache, read);
}

void nvidia::commitCopies(KernelBuilder &kb) {
  NVVM::CpAsyncCommitGroupOp::create(kb);
}

void nvidia::awaitCopies(KernelBuilder &kb, int pending) {
  NVVM::CpAsyncWaitGroupOp::create(kb, pending);
}

static Type getFourOf(Type element) {
  return LLVM::LLVMStructType::getLiteral(element.getContext(),
                                          SmallVector<Type>(4, element));
}

static Vals unpackFour(KernelBuilder &kb, Value four) {
  Vals values;
  for (int64_t i = 0; i < 4; ++i)
    values.push_back(kb.make<LLVM::ExtractValueOp>(four, ArrayRef(i)));
  return values;
}

Vals nvidia::loadMatrices(Ptr row, bool transposed) {
  KernelBuilder &kb = row.address.getBuilder();
  return unpackFour(
      kb, NVVM::LdMatrixOp::create(
              kb, getFourOf(kb.getI32Type()), row.address, 4,
              transposed ? NVVM::MMALayout::col : NVVM::MMALayout::row,
              kb.getAttr<NVVM::LdStMatrixShapeAttr>(8, 8),
              NVVM::LdStMatrixEltType::B16));
}

Vals nvidia::multiplyMatrices(Type element, ArrayRef<Val> a, ArrayRef<Val> b,
                              ArrayRef<Val> sums) {
  KernelBuilder &kb = a.front().getBuilder();
  // The op takes f16 as pairs, but bf16 as words.
  auto operands = [&](ArrayRef<Val> words) {
    return llvm::map_to_vector(words, [&](Val word) -> Value {
      return element.isF16() ? kb.bitcast(word, element) : word;
    });
  };
  SmallVector<Value> lhs = operands(a), rhs = operands(b);
  NVVM::MMATypes type =
      element.isF16() ? NVVM::MMATypes::f16 : NVVM::MMATypes::bf16;
  return unpackFour(
      kb, NVVM::MmaOp::create(
              kb, getFourOf(kb.getF32Type()), lhs, rhs, kb.materialize(sums),
              ArrayRef<int64_t>{16, 8, 16}, std::nullopt, std::nullopt,
              std::array{type, type},
              std::array{NVVM::MMALayout::row, NVVM::MMALayout::col}));
}
