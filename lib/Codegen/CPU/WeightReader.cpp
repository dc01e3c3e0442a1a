// Packed weights are read where they lie. Plain ones are repacked into the
// cache just before use. Either way the next ones are fetched during the work.

#include "WeightReader.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

/// Branches between two records, whose `getFields` lists their values.
template <typename Then, typename Otherwise>
static auto choose(KernelBuilder &kb, Val condition, Then then,
                   Otherwise otherwise) {
  decltype(then()) record;
  auto flatten = [&](auto built) {
    record = built;
    return llvm::map_to_vector(record.getFields(),
                               [](Val *field) { return *field; });
  };
  Vals values = kb.choose(
      condition, [&] { return flatten(then()); },
      [&] { return flatten(otherwise()); });
  for (auto [field, value] : llvm::zip_equal(record.getFields(), values))
    *field = value;
  return record;
}

WeightReader::WeightReader(Kernel &kernel, MatmulStageOp op,
                           const MatmulPlan &plan,
                           const PackedArguments &packing, Ptr repacked)
    : kernel(kernel), op(op), plan(plan), tile(plan.tile), repacked(repacked) {
  for (Value weights : op.getWeights())
    if (std::optional<PackedArguments::Place> place = packing.find(op, weights))
      places.push_back(*place);
  if (!places.empty())
    packed = differ(kernel.pass(packing.isPacked(kernel.host, op)), 0);
}

WeightReader::Chunk WeightReader::getChunk(const DepthPass &pass, Val i) {
  return {pass.strip.expert, pass.strip.term, pass.strip.firstPanel + i,
          pass.firstUnit};
}

WeightReader::Chunk WeightReader::getNextChunk(const DepthPass &pass,
                                               Val i) const {
  const Strip &strip = pass.strip, &next = pass.nextStrip;
  Val end = pass.firstUnit + pass.units;
  Val inPass = i + 1 < strip.panels, inStrip = inPass | (end < plan.units);
  Val restart = select(inStrip, strip.firstPanel, next.firstPanel);
  return {select(inStrip, strip.expert, next.expert),
          plan.terms == 1 ? Val(0) : select(inStrip, strip.term, next.term),
          select(inPass, strip.firstPanel + i + 1, restart),
          select(inPass, pass.firstUnit, select(inStrip, end, 0))};
}

/// A lone last vector is multiplied twice.
Val WeightReader::getVector(Val panel, int v) const {
  return plan.products == 2 ? panel : min(panel * 2 + v, plan.vectors - 1);
}

Ptr WeightReader::inOperand(const Chunk &chunk, int v,
                            function_ref<Ptr(int64_t)> locate) {
  if (std::optional<int64_t> term = chunk.term.getConstant())
    return locate(getOperand(*term, v));
  Ptr first = locate(0), second = locate(1);
  return select(equal(chunk.term, 0), first, second);
}

PlainMatrix WeightReader::getMatrix(const Chunk &chunk, int v) {
  Ptr data = inOperand(chunk, v, [&](int64_t operand) {
    TensorRef tensor = kernel.getTensor(op.getWeights()[operand]);
    return op.getCounts() ? tensor.at(chunk.expert) : tensor.data;
  });
  int64_t operand = getOperand(chunk.term.getConstant().value_or(0), v);
  return getPlainMatrix(plan, op.getWeights()[operand], data);
}

Ptr WeightReader::getPlainColumn(const Chunk &chunk, int v, Val lane) {
  Val column = getVector(chunk.panel, v) * tile.lanes + lane;
  return getMatrix(chunk, v).at(min(column, plan.width - 1),
                                chunk.unit * tile.getUnitDepth());
}

Ptr WeightReader::getPacked(const Chunk &chunk, int v) {
  Val unit = getVector(chunk.panel, v) * plan.units + chunk.unit;
  return inOperand(chunk, v, [&](int64_t operand) {
    const PackedArguments::Place &place = places[operand];
    return kernel.getTensor(place.argument)
        .data.plusBytes(chunk.expert * place.matrixBytes + place.offset +
                        unit * tile.getUnitBytes());
  });
}

/// Packs some units of one panel, and gives its two vectors.
std::array<Ptr, 2> WeightReader::repack(const Chunk &chunk, Val units) {
  Val vectorBytes = units * tile.getUnitBytes();
  std::array<Ptr, 2> to{repacked, repacked.plusBytes(vectorBytes)};
  Val first = getVector(chunk.panel, 0);
  Val vectors = plan.products == 2 ? 1 : min(2, plan.vectors - first);
  for (int product = 0; product < plan.products; ++product)
    packWeights(kernel.kb, plan, getMatrix(chunk, product),
                {first, vectors, chunk.unit, units}, to[product], vectorBytes);
  return to;
}

Val WeightReader::getPassUnits(const Strip &strip, Val rows) const {
  // Fewer rows leave room for longer passes, and so longer streams of weights.
  Val whenPacked = plan.passUnits;
  if (plan.keepsRows)
    whenPacked = ceilDiv(plan.units, ceilDiv(rows * plan.units,
                                             plan.blockRows * plan.passUnits));
  Val whenPlain = plan.repackUnits;
  if (plan.layout == Layout::InOut)
    whenPlain = min(max(plan.slabUnits / strip.panels, 1), whenPlain);
  return select(packed, whenPacked, whenPlain);
}

PanelSource WeightReader::readPacked(const DepthPass &pass, Val i, Val tiles) {
  Chunk chunk = getChunk(pass, i), next = getNextChunk(pass, i);
  return {{getPacked(chunk, 0), getPacked(chunk, 1)},
          {{getPacked(next, 0), getPacked(next, 1)},
           tile.getStepBytes(),
           ceilDiv(tile.getUnitBytes(), tiles)}};
}

/// The steps of a unit fetch from each of the next panel's columns in turn.
Prefetch WeightReader::fetchOutIn(const DepthPass &pass, Val i, Val tiles) {
  Chunk next = getNextChunk(pass, i);
  return {{getPlainColumn(next, 0, 0), getPlainColumn(next, 1, 0)},
          getMatrix(next, 0).columnStride * sizeOf(tile.weight),
          ceilDiv(tile.getStepBytes(), tiles)};
}

/// A block of few tiles waits for memory, which is quickest when read in order.
/// So each address runs along the next pass's rows, those of one product or
/// half of them, if that skips no line. Otherwise each panel fetches its own
/// columns.
Prefetch WeightReader::fetchInOut(const DepthPass &pass, Val i, Val tiles) {
  Val panels = pass.strip.panels;
  Chunk next = getNextChunk(pass, panels);
  PlainMatrix matrix = getMatrix(next, 0);
  int64_t element = sizeOf(tile.weight),
          rowBytes = matrix.depthStride * element;
  int64_t panelBytes =
      tile.getPanelSums() / plan.products * matrix.columnStride * element;
  int64_t unitRows = tile.getUnitDepth() * plan.products / 2;
  auto start = [&](Val row, Val panel, int v) {
    Ptr corner = getPlainColumn(next, plan.products == 2 ? v : 0, 0);
    return corner.plusBytes(row * rowBytes + panel * panelBytes);
  };
  Val runUnits = panels * tiles / unitRows;
  return choose(
      kernel.kb,
      (tiles <= 2) & (runUnits * tile.lanes * lineBytes >= panels * panelBytes),
      [&] {
        Val half = plan.products == 2 ? 0 : pass.units * unitRows;
        Val unitBytes = ceilDiv(panels * panelBytes, runUnits);
        return Prefetch{{start(0, 0, 0), start(half, 0, 1)},
                        ceilDiv(unitBytes, tile.lanes),
                        unitBytes,
                        runUnits,
                        rowBytes,
                        i * tiles * pass.units};
      },
      [&] {
        // Two vectors of 16-bit weights share a line, so they take turns.
        int64_t depths = tile.getWordDepth();
        Ptr second = plan.products == 2 ? start(i % depths, i, 1)
                     : depths == 2 ? start(1, i, 1)
                                   : start(0, i, 1).plusBytes(panelBytes / 2);
        return Prefetch{
            {start(plan.products == 2 ? i % depths : 0, i, 0), second},
            depths * rowBytes,
            0,
            tiles,
            tile.getUnitDepth() * rowBytes};
      });
}

PanelSource WeightReader::readPanel(const DepthPass &pass, Val i, Val tiles) {
  return choose(
      kernel.kb, packed, [&] { return readPacked(pass, i, tiles); },
      [&] {
        return PanelSource{repack(getChunk(pass, i), pass.units),
                           plan.layout == Layout::OutIn
                               ? fetchOutIn(pass, i, tiles)
                               : fetchInOut(pass, i, tiles)};
      });
}
