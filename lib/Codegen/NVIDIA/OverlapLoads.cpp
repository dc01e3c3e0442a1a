// Turns branches round loads into selects, and unrolls the loops round those.

#include "OverlapLoads.h"
#include "Instructions.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/SCF/Utils/Utils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

/// The widest load that can be sent to the zeros.
static constexpr int64_t zeroBytes = 64;

/// Bounds the registers that await loads.
static constexpr uint64_t mostUnrolled = 12;

/// An address in global memory that can always be read.
static Val getZeros(KernelBuilder &kb) {
  constexpr StringLiteral name = "zeros";
  auto zeros = kb.getModule().lookupSymbol<LLVM::GlobalOp>(name);
  if (!zeros) {
    auto builder = OpBuilder::atBlockBegin(kb.getModule().getBody());
    // If LLVM could fold loads of it, it would bring the branches back.
    zeros = LLVM::GlobalOp::create(
        builder, kb.getLoc(),
        LLVM::LLVMArrayType::get(kb.getI8Type(), zeroBytes),
        /*isConstant=*/false, LLVM::Linkage::External, name,
        kb.getStringAttr(std::string(zeroBytes, '\0')), zeroBytes,
        globalMemory);
  }
  return kb.make<LLVM::AddressOfOp>(zeros);
}

static bool isRedirectable(Operation &op) {
  auto load = dyn_cast<LLVM::LoadOp>(op);
  return load && load.getAddr().getType().getAddressSpace() == globalMemory &&
         DataLayout().getTypeSize(load.getType()) <= zeroBytes;
}

/// Whether `branch` only guards some loads, and arithmetic that cannot fail.
static bool isGuardedLoad(scf::IfOp branch) {
  return branch.getNumResults() > 0 &&
         llvm::hasSingleElement(*branch.elseBlock()) &&
         llvm::any_of(*branch.thenBlock(), isRedirectable) &&
         llvm::all_of(*branch.thenBlock(), [](Operation &op) {
           return isRedirectable(op) || (isPure(&op) && !op.getNumRegions());
         });
}

/// Whether `value` is a load of `branch`, or only widens or repeats one.
static bool isLoaded(Value value, scf::IfOp branch) {
  Operation *op = value.getDefiningOp();
  if (!op || op->getParentOp() != branch)
    return false;
  return isa<arith::ExtFOp, vector::BroadcastOp>(op)
             ? isLoaded(op->getOperand(0), branch)
             : isa<LLVM::LoadOp>(op);
}

/// Whether `taken` is `skipped` plus a term that is zero if the loads are.
static bool addsLoads(Value taken, Value skipped, scf::IfOp branch) {
  Operation *op = taken.getDefiningOp();
  auto isFactor = [&](Value operand) { return isLoaded(operand, branch); };
  return isa_and_nonnull<math::FmaOp, arith::AddFOp>(op) &&
         op->getOperand(isa<math::FmaOp>(op) ? 2 : 0) == skipped &&
         llvm::count_if(op->getOperands(), isFactor) + 1 ==
             op->getNumOperands();
}

static void flatten(KernelBuilder &kb, scf::IfOp branch) {
  Val condition = kb.wrap(branch.getCondition());
  kb.setInsertionPointAfter(branch);
  // A select keeps its condition in one of only seven predicate registers, and
  // to free them ptxas would use the first loads before it starts the last.
  for (auto [result, taken, skipped] :
       llvm::zip_equal(branch.getResults(), branch.thenYield().getResults(),
                       branch.elseYield().getResults()))
    result.replaceAllUsesWith(
        addsLoads(taken, skipped, branch)
            ? taken
            : arith::SelectOp::create(kb, condition, taken, skipped));
  for (Operation &op :
       llvm::make_early_inc_range(branch.thenBlock()->without_terminator())) {
    op.moveBefore(branch);
    if (auto load = dyn_cast<LLVM::LoadOp>(op)) {
      kb.setInsertionPoint(load);
      Val address = kb.wrap(Value(load.getAddr()));
      load->setOperand(0, select(condition, address, getZeros(kb)));
    }
  }
  branch.erase();
}

/// Has the users of a load of 16-bit vectors unpack it only after `last`.
static void unpackAfter(KernelBuilder &kb, Value loaded, Operation *last) {
  Val packed = kb.wrap(loaded);
  if (sizeOf(packed.getElementType()) != 2 || packed.getLanes() % 2 != 0)
    return;
  kb.setInsertionPointAfter(last);
  Val words = kb.bitcast(packed, kb.getI32Type());
  Vals pinned = pin(llvm::map_to_vector(
      llvm::seq(words.getLanes()), [&](int i) { return kb.lane(words, i); }));
  loaded.replaceAllUsesExcept(
      kb.bitcast(kb.fromLanes(pinned), packed.getElementType()),
      Value(words).getDefiningOp());
}

/// In a block's runs of loads and arithmetic, moves all that uses a loaded
/// float to the end.
static void putLoadsFirst(KernelBuilder &kb, Block &block) {
  SetVector<Operation *> waiting;
  SetVector<Value> loaded;
  Operation *last = nullptr;
  auto endRun = [&] {
    for (Operation *op : llvm::reverse(waiting))
      op->moveAfter(last);
    for (Value value : loaded)
      unpackAfter(kb, value, last);
    if (loaded.size() > 1) {
      kb.setInsertionPointAfter(last);
      keepLoadsAbove(kb);
    }
    waiting.clear();
    loaded.clear();
  };
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block))) {
    bool waits = llvm::any_of(op->getOperands(), [&](Value operand) {
      return loaded.contains(operand) ||
             waiting.contains(operand.getDefiningOp());
    });
    bool isArithmetic = isPure(op) && !op->getNumRegions() &&
                        !op->hasTrait<OpTrait::IsTerminator>();
    if (waits && isArithmetic) {
      waiting.insert(op);
    } else if (!waits && (isArithmetic || isRedirectable(*op))) {
      last = op;
      if (!isArithmetic &&
          isa<FloatType>(getElementTypeOrSelf(op->getResult(0))))
        loaded.insert(op->getResult(0));
    } else {
      endRun();
    }
  }
  endRun();
}

void nvidia::overlapLoads(KernelBuilder &kb, function_ref<void()> emit) {
  // An op that nothing uses marks the place.
  Operation *before = Value(kb.i32(0)).getDefiningOp();
  emit();
  SmallVector<scf::ForOp> loops;
  for (Operation &op :
       llvm::make_range(before->getIterator(), kb.getInsertionPoint()))
    op.walk([&](scf::ForOp loop) { loops.push_back(loop); });

  OpBuilder::InsertionGuard guard(kb);
  for (scf::ForOp loop : loops) {
    auto branches = llvm::to_vector(loop.getOps<scf::IfOp>());
    std::optional<APInt> trips = loop.getStaticTripCount();
    if (!trips || trips->ule(1) || branches.empty() ||
        !llvm::all_of(branches, isGuardedLoad))
      continue;
    for (scf::IfOp branch : branches)
      flatten(kb, branch);
    // A loop that is left with one trip is replaced by its body.
    Block *unrolled =
        trips->ult(2 * mostUnrolled) ? loop->getBlock() : loop.getBody();
    (void)loopUnrollByFactor(loop, trips->getLimitedValue(mostUnrolled));
    putLoadsFirst(kb, *unrolled);
  }
}
