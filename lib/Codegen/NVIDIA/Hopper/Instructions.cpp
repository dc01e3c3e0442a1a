// Builds the `nvvm` ops for those instructions, or inline PTX where none is
// fit.

#include "Instructions.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

void hopper::onLeader(KernelBuilder &kb, function_ref<void()> body) {
  kb.when(kb.make<NVVM::ElectSyncOp>(kb.getI1Type(), Value()), body);
}

void hopper::synchronizeWarpgroup(KernelBuilder &kb, Val group) {
  Value name = kb.i32(group + 1); // The block's own barrier is number 0.
  NVVM::BarrierOp::create(kb, Type(), name, kb.i32(4 * warpSize),
                          NVVM::BarrierReductionAttr(), Value());
}

void hopper::setRegisters(KernelBuilder &kb, int from, int to) {
  if (from != to)
    NVVM::SetMaxRegisterOp::create(kb, to,
                                   to > from
                                       ? NVVM::SetMaxRegisterAction::increase
                                       : NVVM::SetMaxRegisterAction::decrease);
}

void Barrier::initialize(int arrivals) const {
  KernelBuilder &kb = state.address.getBuilder();
  NVVM::MBarrierInitOp::create(kb, state.address, kb.i32(arrivals), Value());
}

void Barrier::arrive() const {
  NVVM::MBarrierArriveOp::create(state.address.getBuilder(), Type(),
                                 state.address, Value());
}

void Barrier::arriveExpecting(Val copiedBytes) const {
  KernelBuilder &kb = state.address.getBuilder();
  NVVM::MBarrierArriveExpectTxOp::create(
      kb, Type(), state.address, kb.i32(copiedBytes), NVVM::MemScopeKind::CTA,
      /*relaxed=*/false, Value());
}

void Barrier::arriveAfterCopies() const {
  NVVM::CpAsyncMBarrierArriveOp::create(state.address.getBuilder(),
                                        state.address, /*noinc=*/true);
}

void Barrier::await(Val parity) const {
  KernelBuilder &kb = state.address.getBuilder();
  constexpr int longestSleepNanoseconds = 10'000'000;
  Value phase = kb.i32(parity);
  NVVM::MBarrierTryWaitParityOp::create(kb, state.address, phase,
                                        kb.i32(longestSleepNanoseconds));
}

void hopper::fenceSharedProxy(KernelBuilder &kb) {
  NVVM::FenceProxyOp::create(
      kb, NVVM::ProxyKind::async_shared,
      kb.getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
}

void hopper::fenceGlobalProxy(KernelBuilder &kb) {
  NVVM::FenceProxyOp::create(kb, NVVM::ProxyKind::async_global,
                             NVVM::SharedSpaceAttr());
}

void hopper::prefetchMap(Val map) {
  inlinePtx(map.getBuilder(), "prefetch.tensormap [$0];", "l", map);
}

Val hopper::createStreamingPolicy(KernelBuilder &kb) {
  return inlinePtx(kb, "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;",
                   "=l", {}, kb.getI64Type())[0];
}

static SmallVector<Value> getCoordinates(KernelBuilder &kb,
                                         const Corner &corner) {
  return {kb.i32(corner.column), kb.i32(corner.row), kb.i32(corner.matrix)};
}

void hopper::loadBox(Ptr to, Val map, const Corner &corner, Barrier done,
                     std::optional<Val> policy) {
  KernelBuilder &kb = map.getBuilder();
  // The form for a block's own memory needs a newer PTX. A block's shared
  // addresses are also addresses in its cluster.
  constexpr unsigned clusterMemory = 7;
  Value inCluster =
      kb.toPointer(kb.toInteger(to), to.element, clusterMemory).address;
  NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
      kb, inCluster, map, getCoordinates(kb, corner), done.state.address,
      ValueRange(), Value(), policy ? Value(*policy) : Value(),
      NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, NVVM::CTAGroupKindAttr(),
      Value());
}

void hopper::storeBox(Val map, const Corner &corner, Ptr from) {
  KernelBuilder &kb = map.getBuilder();
  NVVM::CpAsyncBulkTensorSharedCTAToGlobalOp::create(
      kb, map, from.address, getCoordinates(kb, corner), Value(),
      NVVM::TMAStoreMode::TILE, Value());
}

void hopper::commitStores(KernelBuilder &kb) {
  NVVM::CpAsyncBulkCommitGroupOp::create(kb);
}

void hopper::awaitStoreSources(KernelBuilder &kb, int pending) {
  NVVM::CpAsyncBulkWaitGroupOp::create(kb, pending, /*read=*/kb.getUnitAttr());
}

void hopper::awaitStores(KernelBuilder &kb) {
  NVVM::CpAsyncBulkWaitGroupOp::create(kb, 0u, UnitAttr());
}

void hopper::storeMatrices(Ptr row, ArrayRef<Val> words) {
  KernelBuilder &kb = row.address.getBuilder();
  NVVM::StMatrixOp::create(kb, row.address, kb.materialize(words),
                           NVVM::MMALayout::row,
                           kb.getAttr<NVVM::LdStMatrixShapeAttr>(8, 8),
                           NVVM::LdStMatrixEltType::B16);
}

/// Describes 16 of a slab's depth, from `depth` on. A plain slab at address
/// 1024 gives 0x4000004000000040 for depth 0, and 2 more for each 16.
static Value describeSlab(KernelBuilder &kb, const Slab &slab, int depth) {
  constexpr int64_t unit = 16, rowBytes = 128, swizzle128 = 1;
  constexpr int leadingShift = 16, strideShift = 32, swizzleShift = 62;
  int64_t toNextSquare = slab.transposed ? 64 * rowBytes : 0;
  int64_t low = toNextSquare / unit << leadingShift;
  int64_t high =
      (8 * rowBytes / unit << strideShift) | (swizzle128 << swizzleShift);
  int64_t offset = depth * (slab.transposed ? rowBytes : 2);
  // Without clusters, shared addresses fit the field's 18 bits.
  Val start = kb.i32(kb.toInteger(slab.data)) / unit + (offset / unit + low);
  return kb.bitcast(kb.fromLanes({start, kb.i32(high >> 32)}), kb.getI64Type());
}

Vals hopper::multiplySlabs(const Slab &a, const Slab &b, ArrayRef<Val> sums,
                           int depths) {
  KernelBuilder &kb = a.data.address.getBuilder();
  auto type = LLVM::LLVMStructType::getLiteral(
      kb.getContext(), SmallVector<Type>(sums.size(), kb.getF32Type()));
  Value all = LLVM::PoisonOp::create(kb, type);
  for (auto [i, sum] : llvm::enumerate(sums))
    all = LLVM::InsertValueOp::create(kb, all, sum, ArrayRef{int64_t(i)});

  using NVVM::MMALayout;
  auto element =
      a.data.element.isF16() ? NVVM::WGMMATypes::f16 : NVVM::WGMMATypes::bf16;
  auto shape = kb.getAttr<NVVM::MMAShapeAttr>(64, int(sums.size()) * 2, 16);
  for (int depth = 0; depth < depths; depth += 16) {
    Value lhs = describeSlab(kb, a, depth), rhs = describeSlab(kb, b, depth);
    all = NVVM::WgmmaMmaAsyncOp::create(
        kb, type, all, lhs, rhs, shape, element, element, NVVM::WGMMATypes::f32,
        NVVM::WGMMAScaleOut::one, NVVM::WGMMAScaleIn::one,
        NVVM::WGMMAScaleIn::one, a.transposed ? MMALayout::col : MMALayout::row,
        b.transposed ? MMALayout::row : MMALayout::col,
        NVVM::MMAIntOverflowAttr());
  }
  return llvm::map_to_vector(llvm::seq(int64_t(sums.size())), [&](int64_t i) {
    return kb.wrap(
        LLVM::ExtractValueOp::create(kb, all, ArrayRef(i)).getResult());
  });
}

void hopper::beginProducts(KernelBuilder &kb) {
  NVVM::WgmmaFenceAlignedOp::create(kb);
}

void hopper::commitProducts(KernelBuilder &kb) {
  NVVM::WgmmaGroupSyncAlignedOp::create(kb);
}

void hopper::awaitProducts(KernelBuilder &kb, int pending) {
  NVVM::WgmmaWaitGroupSyncOp::create(kb, pending);
}

void hopper::releaseIncrement(Ptr counter) {
  // `llvm.atomicrmw` would lose its ordering.
  inlinePtx(counter.address.getBuilder(),
            "red.release.gpu.global.add.u32 [$0], 1;", "l,~{memory}",
            counter.address);
}

void hopper::acquireWhenEqual(Ptr counter, Val value) {
  KernelBuilder &kb = value.getBuilder();
  constexpr int pauseNanoseconds = 200;
  kb.loopWhile(
      {},
      [&](const Vals &) {
        auto seen = LLVM::LoadOp::create(kb, counter.element, counter.address,
                                         sizeOf(counter.element));
        seen.setOrdering(LLVM::AtomicOrdering::acquire);
        seen.setSyncscope("device");
        return differ(kb.wrap(seen.getResult()), value);
      },
      [&](const Vals &) {
        NVVM::NanosleepOp::create(kb, kb.i32(pauseNanoseconds));
        return Vals();
      });
}

void hopper::discardLine(Ptr line) {
  inlinePtx(line.address.getBuilder(), "discard.global.L2 [$0], 128;",
            "l,~{memory}", line.address);
}

void hopper::fenceGpu(KernelBuilder &kb) {
  LLVM::FenceOp::create(kb, LLVM::AtomicOrdering::acq_rel, "device");
}
