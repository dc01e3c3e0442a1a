// Packed weights are read where they lie. Plain ones are repacked into the
// cache just before use. Either way the next ones are fetched during the work.

#include "WeightReader.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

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
  return {pass.strip.expert, pass.strip.firstPanel + i, pass.firstUnit};
}

WeightReader::Chunk WeightReader::getNextChunk(const DepthPass &pass,
                                               Val i) const {
  const Strip &strip = pass.strip, &next = pass.nextStrip;
  Val end = pass.firstUnit + pass.units;
  Val inPass = i + 1 < strip.panels, inStrip = inPass | (end < plan.units);
  Val restart = select(inStrip, strip.firstPanel, next.firstPanel);
  return {select(inStrip, strip.expert, next.expert),
          select(inPass, strip.firstPanel + i + 1, restart),
          select(inPass, pass.firstUnit, select(inStrip, end, 0))};
}

/// A lone last vector is multiplied twice.
Val WeightReader::getVector(Val panel, int v) const {
  return plan.products == 2 ? panel : min(panel * 2 + v, plan.vectors - 1);
}

PlainMatrix WeightReader::getMatrix(Val expert, int product) {
  Value weights = op.getWeights()[product];
  TensorRef tensor = kernel.getTensor(weights);
  return getPlainMatrix(plan, weights,
                        op.getCounts() ? tensor.at(expert) : tensor.data);
}

Ptr WeightReader::getPlainColumn(const Chunk &chunk, int v, Val lane) {
  Val column = getVector(chunk.panel, v) * tile.lanes + lane;
  return getMatrix(chunk.expert, getProduct(v))
      .at(min(column, plan.width - 1), chunk.unit * tile.getUnitDepth());
}

Ptr WeightReader::getPacked(const Chunk &chunk, int v) {
  const PackedArguments::Place &place = places[getProduct(v)];
  Val unit = getVector(chunk.panel, v) * plan.units + chunk.unit;
  return kernel.getTensor(place.argument)
      .data.plusBytes(chunk.expert * place.matrixBytes + place.offset +
                      unit * tile.getUnitBytes());
}

/// Packs `panels` from `chunk` on as [panel][vector of the panel][unit].
void WeightReader::repack(const Chunk &chunk, Val panels, Val units) {
  Val vectorBytes = units * tile.getUnitBytes();
  Val first = getVector(chunk.panel, 0);
  Val vectors =
      plan.products == 2 ? panels : min(panels * 2, plan.vectors - first);
  for (int product = 0; product < plan.products; ++product)
    packWeights(kernel.kb, plan, getMatrix(chunk.expert, product),
                {first, vectors, chunk.unit, units},
                repacked.plusBytes(vectorBytes * product),
                vectorBytes * plan.products);
}

std::array<Ptr, 2> WeightReader::getRepacked(Val i, Val units) const {
  Val vectorBytes = units * tile.getUnitBytes();
  Ptr first = repacked.plusBytes(vectorBytes * 2 * i);
  return {first, first.plusBytes(vectorBytes)};
}

Val WeightReader::getPassUnits(const Strip &strip, Val rows) const {
  // Fewer rows leave room for longer passes, and so longer streams of weights.
  Val whenPacked = plan.passUnits;
  if (plan.keepsRows)
    whenPacked = ceilDiv(plan.units, ceilDiv(rows * plan.units,
                                             plan.blockRows * plan.passUnits));
  // [in, out] weights are repacked for the whole strip at once, so that runs of
  // each of their rows are read together.
  return select(packed, whenPacked,
                plan.layout == Layout::OutIn
                    ? plan.passUnits
                    : min(plan.repackUnits / strip.panels, plan.passUnits));
}

void WeightReader::beginPass(const DepthPass &pass) {
  if (plan.layout == Layout::InOut)
    kernel.kb.when(equal(packed, 0), [&] {
      repack(getChunk(pass, 0), pass.strip.panels, pass.units);
    });
}

PanelSource WeightReader::readPacked(const DepthPass &pass, Val i, Val tiles) {
  Chunk chunk = getChunk(pass, i), next = getNextChunk(pass, i);
  return {{getPacked(chunk, 0), getPacked(chunk, 1)},
          {{getPacked(next, 0), getPacked(next, 1)},
           tile.getStepBytes(),
           ceilDiv(tile.getUnitBytes(), tiles)},
          tiles};
}

/// The steps of a unit fetch from each of the next panel's columns in turn.
PanelSource WeightReader::readOutIn(const DepthPass &pass, Val i, Val tiles) {
  repack(getChunk(pass, i), 1, pass.units);
  Chunk next = getNextChunk(pass, i);
  return {getRepacked(0, pass.units),
          {{getPlainColumn(next, 0, 0), getPlainColumn(next, 1, 0)},
           getMatrix(0, 0).columnStride * sizeOf(tile.weight),
           ceilDiv(tile.getStepBytes(), tiles)},
          tiles};
}

/// The first tile fetches this panel's columns of the next pass. Two vectors of
/// 16-bit weights share a line, so they take alternate rows.
PanelSource WeightReader::readInOut(const DepthPass &pass, Val i) {
  Chunk next = getNextChunk(pass, pass.strip.panels);
  next.panel = next.panel + i;
  PlainMatrix matrix = getMatrix(0, 0);
  bool panelSharesLine = plan.products == 1 || matrix.columnStride == 2;
  auto fetch = [&](int v) {
    Val row = (panelSharesLine ? v : i) % tile.getWordDepth();
    return getPlainColumn(next, v, 0) + row * matrix.depthStride;
  };
  int64_t stepBytes = matrix.depthStride * 4;
  return {getRepacked(i, pass.units),
          {{fetch(0), fetch(1)}, stepBytes, stepBytes * tile.lanes},
          1};
}

PanelSource WeightReader::readPanel(const DepthPass &pass, Val i, Val tiles) {
  auto flatten = [](const PanelSource &s) {
    return Vals{s.weights[0].address,
                s.weights[1].address,
                s.prefetch.from[0].address,
                s.prefetch.from[1].address,
                s.prefetch.stepBytes,
                s.prefetch.unitBytes,
                s.fetchingTiles};
  };
  Vals v = kernel.kb.choose(
      packed, [&] { return flatten(readPacked(pass, i, tiles)); },
      [&] {
        return flatten(plan.layout == Layout::OutIn ? readOutIn(pass, i, tiles)
                                                    : readInOut(pass, i));
      });
  auto at = [&](int n) { return Ptr{v[n], tile.weight}; };
  return {{at(0), at(1)}, {{at(2), at(3)}, v[4], v[5]}, v[6]};
}
