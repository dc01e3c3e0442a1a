// Tensor-core instructions: ldmatrix, stmatrix and mma.

#include "Instructions/Fragments.h"
#include "Instructions/Lanewise.h"
#include "Machine/Block.h"

#include <cstring>

namespace moe::emulator {
namespace {

/// Lane 8m + r supplies the address of row r of matrix m.
uint64_t getRowAddress(Warp &warp, const Instruction &instruction,
                       unsigned operand, unsigned matrix, unsigned row) {
  warp.lane = 8 * matrix + row;
  uint64_t address = getSharedAddress(warp, instruction, operand);
  checkAlignment(address, 16);
  return address;
}

void executeLoadMatrix(Warp &warp, const Instruction &instruction,
                       LaneMask lanes) {
  if (!convergeWholeWarp(warp, lanes))
    return;
  Modifiers m = instruction.modifiers;
  Fragment fragments[4]; // An output may be the address register.
  for (unsigned matrix = 0; matrix < m.count; ++matrix)
    for (unsigned row = 0; row < 8; ++row)
      std::memcpy(
          &fragments[matrix][row],
          warp.block.shared.readTogether(
              warp, getRowAddress(warp, instruction, m.count, matrix, row)),
          16);
  for (unsigned matrix = 0; matrix < m.count; ++matrix)
    warp.low(instruction.operands[matrix]) = std::bit_cast<Lanes<uint32_t>>(
        m.mode ? transpose(fragments[matrix]) : fragments[matrix]);
}

void executeStoreMatrix(Warp &warp, const Instruction &instruction,
                        LaneMask lanes) {
  if (!convergeWholeWarp(warp, lanes))
    return;
  Modifiers m = instruction.modifiers;
  for (unsigned matrix = 0; matrix < m.count; ++matrix) {
    auto fragment =
        std::bit_cast<Fragment>(warp.low(instruction.operands[1 + matrix]));
    if (m.mode)
      fragment = transpose(fragment);
    for (unsigned row = 0; row < 8; ++row)
      std::memcpy(warp.block.shared.writeTogether(
                      warp, getRowAddress(warp, instruction, 0, matrix, row)),
                  &fragment[row], 16);
  }
  warp.block.noteProgress();
}

void takeMatrixShape(Statement &s) {
  for (std::string_view modifier : {"sync", "aligned", "m8n8", "b16"})
    s.require(modifier);
  s.takeSpace();
  s.modifiers.count = 1 << s.require("x1 x2 x4");
  s.modifiers.mode = s.accept("trans");
}

void loadMatrix(Statement &s) {
  takeMatrixShape(s);
  s.outputs(s.modifiers.count, b32);
  s.address();
  s.instruction.execute = executeLoadMatrix;
}

void storeMatrix(Statement &s) {
  s.requireTarget(90);
  takeMatrixShape(s);
  s.address();
  s.inputs(s.modifiers.count, b32);
  s.instruction.execute = executeStoreMatrix;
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
  return {
      {"ldmatrix", loadMatrix}, {"mma", multiply}, {"stmatrix", storeMatrix}};
}

} // namespace moe::emulator
