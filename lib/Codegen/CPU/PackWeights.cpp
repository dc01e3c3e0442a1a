// Rearranges plain weights as the microkernel reads them.

#include "PackWeights.h"
#include "Microkernel.h"
#include "moe/Transforms/Views.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

PlainMatrix cpu::getPlainMatrix(const MatmulPlan &plan, Value weights,
                                Ptr data) {
  SmallVector<int64_t> strides = resolveView(weights)->strides;
  return {data, strides[getWidthAxis(plan.layout, strides.size())],
          strides[getDepthAxis(plan.layout, strides.size())]};
}

void cpu::withUnitLoader(KernelBuilder &kb, const MatmulPlan &plan, Val unit,
                         function_ref<void(function_ref<Val(Ptr)>)> use) {
  int whole = int(plan.tile.getUnitDepth()), tail = int(plan.depth % whole);
  kb.when(
      tail == 0 ? Val(1) : unit < plan.depth / whole,
      [&] { use([&](Ptr from) { return from.load(whole); }); },
      [&] {
        use([&](Ptr from) { return kb.padWithZeros(from.load(tail), whole); });
      });
}

/// Transposes a square of words by the shuffles that CPUs do in one step: first
/// within each group of four lanes, and then of whole groups.
static void transpose(KernelBuilder &kb, Vals &rows) {
  int lanes = int(rows.size()), groups = lanes / 4;
  for (int round = 0; round < 2; ++round) {
    Vals in = rows;
    for (int r = 0; r < lanes; ++r) {
      int first = r / 4 * 4 + r % 4 / 2;
      rows[r] = kb.shuffle(in[first], in[first + 2], lanes, [&](int i) {
        return i % 2 * lanes + i / 4 * 4 + r % 2 * 2 + i % 4 / 2;
      });
    }
  }
  for (int span = 1; span < groups; span *= 2) {
    Vals in = rows;
    for (int r = 0; r < lanes; ++r) {
      int group = r / 4, first = group % (groups / 2) * 8 + r % 4;
      rows[r] = kb.shuffle(in[first], in[first + 4], lanes, [&](int i) {
        return (i / 4 * 2 + group / (groups / 2)) * 4 + i % 4;
      });
    }
  }
}

void cpu::transposeUnit(KernelBuilder &kb, const TileShape &tile, Ptr unit) {
  auto at = [&](int64_t i) {
    return unit.as(kb.getI32Type()) + i * tile.lanes;
  };
  Vals words = llvm::map_to_vector(llvm::seq(tile.lanes), [&](int step) {
    return at(step).load(tile.lanes);
  });
  transpose(kb, words);
  for (int row = 0; row < tile.lanes; ++row)
    at(row).store(words[row]);
}

/// Puts the weights of a step's two depths where the microkernel widens them
/// most cheaply: bf16 in pairs, and f16 one depth after the other.
/// `source(column, half)` says which lane of `a` and `b` holds each.
static Val arrangeStep(KernelBuilder &kb, const TileShape &tile, Val a, Val b,
                       function_ref<int(int, int)> source) {
  return kb.shuffle(a, b, 2 * tile.lanes, [&](int i) {
    return tile.weight.isBF16() ? source(i / 2, i % 2)
                                : source(i % tile.lanes, i / tile.lanes);
  });
}

static void packAlongDepth(KernelBuilder &kb, const MatmulPlan &plan,
                           const PlainMatrix &matrix, Val vector, Val unit,
                           Ptr packed) {
  const TileShape &tile = plan.tile;
  withUnitLoader(kb, plan, unit, [&](function_ref<Val(Ptr)> load) {
    Vals rows;
    for (int i = 0; i < tile.lanes; ++i) {
      Val column = vector * tile.lanes + i;
      if (plan.width % tile.lanes != 0)
        column = min(column, plan.width - 1);
      rows.push_back(
          kb.bitcast(load(matrix.at(column, unit * tile.getUnitDepth())),
                     kb.getI32Type()));
    }
    transpose(kb, rows);
    for (auto [step, words] : llvm::enumerate(rows)) {
      Val weights = kb.bitcast(words, matrix.data.element);
      if (tile.getWordDepth() == 2)
        weights =
            arrangeStep(kb, tile, weights, weights,
                        [](int column, int half) { return 2 * column + half; });
      packed.plusBytes(step * tile.getStepBytes()).store(weights);
    }
  });
}

/// Packs one step of the vectors that hold `columns` from `first` on.
static void packStep(KernelBuilder &kb, const TileShape &tile,
                     const DepthRows &matrix, Val step, Val first, int columns,
                     Ptr packed, Val vectorBytes) {
  int lanes = int(llvm::alignTo(columns, tile.lanes));
  bool hasWholeUnits = (matrix.depth % tile.getUnitDepth()).getConstant() == 0;
  Vals halves;
  for (int half = 0; half < tile.getWordDepth(); ++half) {
    Val depth = step * tile.getWordDepth() + half;
    Val isPast = hasWholeUnits ? Val(0) : depth >= matrix.depth;
    Ptr from =
        matrix.getRow(select(isPast, 0, depth)) + first * matrix.columnStride;
    Val row = kb.convert(from.loadStrided(columns, matrix.columnStride),
                         packed.element);
    halves.push_back(kb.padWithZeros(select(isPast, 0, row), lanes));
    if (matrix.isCold)
      prefetchElements(from.plusBytes(2 * lineBytes), columns);
  }
  for (int v = 0; v < lanes / tile.lanes; ++v)
    packed.plusBytes(vectorBytes * v)
        .store(halves.size() == 1
                   ? kb.slice(halves[0], v * tile.lanes, tile.lanes)
                   : arrangeStep(kb, tile, halves[0], halves[1],
                                 [&](int column, int half) {
                                   return half * lanes + v * tile.lanes +
                                          column;
                                 }));
}

/// A unit's rows are read side by side, so that the stores are sequential, and
/// two vectors at a time, so that no line of 16-bit elements is read twice.
void cpu::packAlongWidth(KernelBuilder &kb, const TileShape &tile,
                         const DepthRows &matrix, const PackRange &range,
                         Ptr packed, Val vectorBytes, Val unitBytes) {
  Val whole = min(range.vectors, matrix.width / tile.lanes - range.firstVector);
  Val paired = whole & -2;
  kb.forEach(range.units, [&](Val unit) {
    auto pack = [&](Val v, int columns) {
      Ptr to = packed.plusBytes(v * vectorBytes + unit * unitBytes);
      kb.forEach(tile.lanes, [&](Val step) {
        packStep(kb, tile, matrix, (range.firstUnit + unit) * tile.lanes + step,
                 (range.firstVector + v) * tile.lanes, columns,
                 to.plusBytes(step * tile.getStepBytes()), vectorBytes);
      });
    };
    kb.forEach({0, paired, 2}, [&](Val v) { pack(v, 2 * tile.lanes); });
    kb.when(paired < whole, [&] { pack(paired, tile.lanes); });
    if (int tail = int(matrix.width % tile.lanes))
      kb.when(whole < range.vectors, [&] { pack(whole, tail); });
  });
}

/// Walks the range in the order in which the plain weights lie.
static void emitPacking(KernelBuilder &kb, const MatmulPlan &plan,
                        const PlainMatrix &matrix, const PackRange &range,
                        Ptr packed, Val vectorBytes) {
  const TileShape &tile = plan.tile;
  if (plan.layout == Layout::OutIn)
    return kb.forEach(range.vectors, [&](Val v) {
      kb.forEach(range.units, [&](Val unit) {
        packAlongDepth(
            kb, plan, matrix, range.firstVector + v, range.firstUnit + unit,
            packed.plusBytes(v * vectorBytes + unit * tile.getUnitBytes()));
      });
    });
  packAlongWidth(kb, tile,
                 {[&](Val depth) { return matrix.at(0, depth); }, plan.depth,
                  plan.width, matrix.columnStride},
                 range, packed, vectorBytes, tile.getUnitBytes());
}

void cpu::packWeights(KernelBuilder &caller, const MatmulPlan &plan,
                      PlainMatrix matrix, PackRange range, Ptr packed,
                      Val vectorBytes) {
  std::string name =
      llvm::formatv("pack_{0}_{1}_{2}x{3}_by_{4}x{5}",
                    stringifyEnum(plan.layout), plan.tile.weight, plan.width,
                    plan.depth, matrix.columnStride, matrix.depthStride);
  // As integers, the weights' bits move without any conversion.
  matrix.data.element = packed.element =
      caller.getIntegerType(plan.tile.weight.getIntOrFloatBitWidth());
  caller.outline(name,
                 {&matrix.data.address, &packed.address, &range.firstVector,
                  &range.vectors, &range.firstUnit, &range.units, &vectorBytes},
                 [&](KernelBuilder &kb) {
                   emitPacking(kb, plan, matrix, range, packed, vectorBytes);
                 });
}
