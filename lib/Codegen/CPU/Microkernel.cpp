// Multiplies a tile of packed rows by a panel of packed weights, with the sums
// in registers. Each sum takes its terms in the order of depth, whatever the
// tile's height, so a row's result does not depend on its neighbours.

#include "Microkernel.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

Val cpu::dotPairs(Val sums, Val a, Val b) {
  KernelBuilder &kb = sums.getBuilder();
  return kb
      .intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", sums.getType(),
                 {sums, kb.bitcast(a, kb.getBF16Type()),
                  kb.bitcast(b, kb.getBF16Type())})
      .front();
}

void cpu::prefetchLine(Ptr address) {
  constexpr unsigned forReading = 0, intoL2 = 2, dataCache = 1;
  LLVM::Prefetch::create(address.address.getBuilder(), address.address,
                         forReading, intoL2, dataCache);
}

void cpu::prefetchElements(Ptr first, int64_t count) {
  for (int64_t at = 0; at < count * sizeOf(first.element); at += lineBytes)
    prefetchLine(first.plusBytes(at));
}

void cpu::streamLines(Ptr to, Val values) {
  KernelBuilder &kb = values.getBuilder();
  LLVM::StoreOp::create(kb, kb.convert(values, to.element), to.address,
                        lineBytes,
                        /*isVolatile=*/false, /*isNonTemporal=*/true);
}

static Val getUnitOffset(KernelBuilder &kb, const Prefetch &prefetch,
                         Val unit) {
  // Some CPUs take far longer to divide 64 bits.
  Val number = kb.i32(prefetch.firstUnit + unit),
      run = kb.i32(prefetch.runUnits);
  Val runs = number / run * prefetch.runBytes;
  return runs + number % run * prefetch.unitBytes;
}

static void prefetchStep(const Prefetch &prefetch, Val unitOffset, Val step) {
  for (Ptr from : prefetch.from)
    prefetchLine(
        from.plusBytes(unitOffset).plusBytes(step * prefetch.stepBytes));
}

/// The f32 weights of one of a step's depths.
static Val widenStep(KernelBuilder &kb, const TileShape &shape, Ptr step,
                     int half) {
  if (!shape.weight.isBF16())
    return kb.f32(
        (step.as(shape.weight) + half * shape.lanes).load(shape.lanes));
  // A bf16 is the top half of an f32.
  Val words = step.as(kb.getI32Type()).load(shape.lanes);
  return kb.bitcast(half == 0 ? words << 16 : words & -0x10000,
                    kb.getF32Type());
}

/// Adds one step to `sums`, which holds two vectors for each row.
static void multiplyStep(KernelBuilder &kb, const TileShape &shape, Ptr rows,
                         std::array<Ptr, 2> weights, Vals &sums) {
  auto forEachRow = [&](Type type, int64_t half, std::array<Val, 2> columns,
                        function_ref<Val(Val, Val, Val)> multiplyAdd) {
    for (size_t row = 0; row < sums.size() / 2; ++row) {
      Ptr element = rows + (row * shape.getUnitDepth() + half);
      Val factor = kb.splat(element.as(type).load(), shape.lanes);
      for (int v = 0; v < 2; ++v)
        sums[2 * row + v] = multiplyAdd(sums[2 * row + v], columns[v], factor);
    }
  };
  if (shape.engine == Engine::Bf16Dot) {
    Type word = kb.getI32Type();
    return forEachRow(word, 0,
                      {weights[0].as(word).load(shape.lanes),
                       weights[1].as(word).load(shape.lanes)},
                      dotPairs);
  }
  for (int half = 0; half < shape.getWordDepth(); ++half)
    forEachRow(shape.lhs, half,
               {widenStep(kb, shape, weights[0], half),
                widenStep(kb, shape, weights[1], half)},
               [](Val sum, Val a, Val b) { return fma(a, b, sum); });
}

static void multiplyInVectors(KernelBuilder &kb, const TileShape &shape,
                              const TileProduct &p, int height) {
  int count = 2 * height;
  Vals initial = kb.choose(
      p.isFirst,
      [&] {
        return Vals(count,
                    kb.constant(kb.withLanes(kb.getF32Type(), shape.lanes), 0));
      },
      [&] {
        return llvm::map_to_vector(llvm::seq(count), [&](int i) {
          return (p.sums + i * shape.lanes).load(shape.lanes);
        });
      });
  Val units = ceilDiv(p.steps, shape.lanes);
  Vals sums = kb.loop(units, initial, [&](Val unit, const Vals &before) {
    Ptr rows = p.rows + unit * p.unitRows * shape.getUnitDepth();
    Val steps = min(p.steps - unit * shape.lanes, shape.lanes);
    Val fetched = getUnitOffset(kb, p.prefetch, unit);
    return kb.loop(steps, before, [&](Val step, Vals running) {
      prefetchStep(p.prefetch, fetched, step);
      Val offset = unit * shape.getUnitBytes() + step * shape.getStepBytes();
      multiplyStep(
          kb, shape, rows + step * shape.getWordDepth(),
          {p.weights[0].plusBytes(offset), p.weights[1].plusBytes(offset)},
          running);
      return running;
    });
  });
  for (auto [i, sum] : llvm::enumerate(sums))
    (p.sums + i * shape.lanes).store(sum);
}

namespace {
/// One of AMX's eight registers, each 16 rows of 64 bytes.
struct TileRegister {
  static constexpr int count = 8, rows = 16, rowBytes = 64;

  Val name() const { return kb.constant(kb.getI8Type(), number); }
  void zero() const { kb.intrinsic("llvm.x86.tilezero", {}, name()); }
  void load(Ptr from, int64_t pitch = rowBytes) const {
    kb.intrinsic("llvm.x86.tileloadd64", {}, {name(), from.address, pitch});
  }
  void store(Ptr to, int64_t pitch) const {
    kb.intrinsic("llvm.x86.tilestored64", {}, {name(), to.address, pitch});
  }
  void addProduct(TileRegister a, TileRegister b) const {
    kb.intrinsic("llvm.x86.tdpbf16ps", {}, {name(), a.name(), b.name()});
  }

  KernelBuilder &kb;
  int number;
};
} // namespace

static void multiplyInTiles(KernelBuilder &kb, const TileShape &shape,
                            const TileProduct &p, int quanta) {
  auto sums = [&](int q, int v) { return TileRegister{kb, 2 * q + v}; };
  auto rows = [&](int q) { return TileRegister{kb, 4 + q}; };
  auto weights = [&](int v) { return TileRegister{kb, 6 + v}; };
  int64_t pitch = shape.getPanelSums() * sizeOf(p.sums.element);
  auto forEachSum = [&](function_ref<void(TileRegister, Ptr)> body) {
    for (int q = 0; q < quanta; ++q)
      for (int v = 0; v < 2; ++v)
        body(sums(q, v), (p.sums + v * shape.lanes)
                             .plusBytes(pitch * TileRegister::rows * q));
  };

  kb.when(
      p.isFirst, [&] { forEachSum([](TileRegister r, Ptr) { r.zero(); }); },
      [&] { forEachSum([&](TileRegister r, Ptr at) { r.load(at, pitch); }); });
  kb.forEach(ceilDiv(p.steps, shape.lanes), [&](Val unit) {
    for (int v = 0; v < 2; ++v)
      weights(v).load(p.weights[v].plusBytes(unit * shape.getUnitBytes()));
    for (int q = 0; q < quanta; ++q) {
      rows(q).load(p.rows + (unit * p.unitRows + q * TileRegister::rows) *
                                shape.getUnitDepth());
      for (int v = 0; v < 2; ++v)
        sums(q, v).addProduct(rows(q), weights(v));
    }
    Val fetched = getUnitOffset(kb, p.prefetch, unit);
    for (int step = 0; step < shape.lanes; ++step)
      prefetchStep(p.prefetch, fetched, step);
  });
  forEachSum([&](TileRegister r, Ptr at) { r.store(at, pitch); });
}

void cpu::withEngine(KernelBuilder &kb, const TileShape &shape,
                     function_ref<void()> body) {
  if (shape.engine != Engine::Tiles)
    return body();
  // Byte 0 is the palette, bytes from 16 each register's 16-bit row size, and
  // bytes from 48 its row count.
  std::array<int8_t, 64> bytes = {1};
  for (int i = 0; i < TileRegister::count; ++i) {
    bytes[16 + 2 * i] = TileRegister::rowBytes;
    bytes[48 + i] = TileRegister::rows;
  }
  Ptr configuration = kb.allocate(kb.getI8Type(), bytes.size());
  configuration.store(kb.constant(DenseElementsAttr::get(
      VectorType::get(bytes.size(), kb.getI8Type()), ArrayRef<int8_t>(bytes))));
  kb.intrinsic("llvm.x86.ldtilecfg", {}, configuration.address);
  body();
  kb.intrinsic("llvm.x86.tilerelease", {}, {});
}

/// The values of `p`, in the order of the microkernel's parameters.
static SmallVector<Val *> getFields(TileProduct &p) {
  SmallVector<Val *> fields{
      &p.quanta, &p.rows.address, &p.weights[0].address, &p.weights[1].address,
      &p.steps,  &p.sums.address, &p.unitRows,           &p.isFirst};
  llvm::append_range(fields, p.prefetch.getFields());
  return fields;
}

void cpu::multiplyTile(KernelBuilder &caller, const TileShape &shape,
                       const TileProduct &product) {
  TileProduct p = product;
  caller.outline(
      llvm::formatv("multiply_{0}_by_{1}", shape.lhs, shape.weight).str(),
      getFields(p), [&](KernelBuilder &kb) {
        kb.specialize(p.quanta, 1, shape.maxQuanta, [&](int quanta) {
          if (shape.engine == Engine::Tiles)
            multiplyInTiles(kb, shape, p, quanta);
          else
            multiplyInVectors(kb, shape, p, quanta);
        });
      });
}
