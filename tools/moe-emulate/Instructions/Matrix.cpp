// Tensor-core instructions: ldmatrix and mma.
//
// Fragments are built from 8x8 matrices. Of each, lane 4g + q holds columns 2q
// and 2q + 1 of row g.

#include "Instructions/FloatFormats.h"
#include "Instructions/Lanewise.h"
#include "Machine/Block.h"

#include <cstring>

namespace moe::emulator {
namespace {

template <bool isTransposed>
void executeLoadMatrix(Warp &warp, const Instruction &instruction,
                       LaneMask lanes) {
  if (!convergeWholeWarp(warp, lanes))
    return;
  unsigned count = instruction.modifiers.count;
  uint16_t rows[warpSize][8]; // Lane i supplies the address of row i.
  for (unsigned row = 0; row < 8 * count; ++row) {
    warp.lane = row;
    Space space = instruction.modifiers.space;
    uint64_t address = getAddress(warp, instruction, count);
    checkAlignment(address, 16);
    resolveGeneric(space, address);
    if (space != Space::Shared)
      fail(Status::IllegalAddress, "ldmatrix reads only shared memory");
    std::memcpy(rows[row], warp.block.shared.readTogether(warp, address, 16),
                16);
  }
  for (unsigned matrix = 0; matrix < count; ++matrix) {
    uint16_t values[8][8];
    for (unsigned i = 0; i < 8; ++i)
      for (unsigned j = 0; j < 8; ++j)
        values[i][j] =
            isTransposed ? rows[8 * matrix + j][i] : rows[8 * matrix + i][j];
    std::memcpy(warp.low(instruction.operands[matrix]).data(), values,
                sizeof(values));
  }
}

void loadMatrix(Statement &s) {
  for (std::string_view modifier : {"sync", "aligned", "m8n8", "b16"})
    s.require(modifier);
  s.takeSpace();
  s.modifiers.count = 1 << s.require("x1 x2 x4");
  s.outputs(s.modifiers.count, b32);
  s.address();
  s.instruction.execute =
      s.accept("trans") ? executeLoadMatrix<true> : executeLoadMatrix<false>;
}

using Matrix = float[8][8];

template <float decode(uint32_t)>
void unpack(const Lanes<uint32_t> &fragment, Matrix &matrix) {
  uint16_t halves[8][8];
  std::memcpy(halves, fragment.data(), sizeof(halves));
  for (unsigned i = 0; i < 8; ++i)
    for (unsigned j = 0; j < 8; ++j)
      matrix[i][j] = decode(halves[i][j]);
}

/// D[16x8] = A[16xK] B[Kx8] + C, where K = 8 * steps. A's register 2s + h holds
/// rows from 8h and depths from 8s; B's register s holds those depths, with a
/// row for each column. Accumulators 2h and 2h + 1 hold even and odd columns.
template <float decode(uint32_t), unsigned steps>
void executeMultiply(Warp &warp, const Instruction &instruction,
                     LaneMask lanes) {
  if (!convergeWholeWarp(warp, lanes))
    return;
  const Register *d = instruction.operands.data(), *a = d + 4;
  const Register *b = a + 2 * steps, *c = b + steps;

  // A row is one host vector: its even columns, then its odd ones.
  using Row = float __attribute__((vector_size(32)));
  Row right[8 * steps], sums[2][8];
  for (unsigned step = 0; step < steps; ++step) {
    Matrix m;
    unpack<decode>(warp.low(b[step]), m);
    for (unsigned k = 0; k < 8; ++k)
      right[8 * step + k] = Row{m[0][k], m[2][k], m[4][k], m[6][k],
                                m[1][k], m[3][k], m[5][k], m[7][k]};
  }
  auto getQuad = [&](unsigned accumulator, unsigned row) {
    return reinterpret_cast<char *>(&sums[accumulator / 2][row]) +
           16 * (accumulator % 2);
  };
  for (unsigned i = 0; i < 4; ++i)
    for (unsigned row = 0; row < 8; ++row)
      std::memcpy(getQuad(i, row), &warp.low(c[i])[4 * row], 16);
  for (unsigned half = 0; half < 2; ++half) {
    for (unsigned step = 0; step < steps; ++step) {
      Matrix left;
      unpack<decode>(warp.low(a[2 * step + half]), left);
      for (unsigned k = 0; k < 8; ++k)
        for (unsigned row = 0; row < 8; ++row)
          sums[half][row] += left[row][k] * right[8 * step + k];
    }
  }
  for (unsigned i = 0; i < 4; ++i)
    for (unsigned row = 0; row < 8; ++row)
      std::memcpy(&warp.low(d[i])[4 * row], getQuad(i, row), 16);
}

void multiply(Statement &s) {
  for (std::string_view modifier : {"sync", "aligned", "row", "col", "f32"})
    s.require(modifier);
  unsigned steps = 1 + s.require("m16n8k8 m16n8k16");
  bool isBFloat = s.require("f16 bf16");
  s.require(isBFloat ? "bf16" : "f16");
  s.require("f32");
  s.outputs(4, f32);
  s.inputs(2 * steps, b32);
  s.inputs(steps, b32);
  s.inputs(4, f32);
  constexpr Executor executors[2][2] = {
      {executeMultiply<decodeF16, 1>, executeMultiply<decodeF16, 2>},
      {executeMultiply<decodeBF16, 1>, executeMultiply<decodeBF16, 2>}};
  s.instruction.execute = executors[isBFloat][steps - 1];
}

} // namespace

InstructionTable getMatrixInstructions() {
  return {{"ldmatrix", loadMatrix}, {"mma", multiply}};
}

} // namespace moe::emulator
