// Hopper's warpgroup instructions: wgmma and setmaxnreg.
//
// A wgmma computes its product at once. Nothing may touch its registers or
// overwrite its operands until it is waited for, so nothing can tell.

#include "Instructions/Fragments.h"
#include "Instructions/Lanewise.h"
#include "Machine/Block.h"
#include "Machine/TensorMap.h"

namespace moe::emulator {
namespace {

constexpr unsigned depth = 16, widest = 256;

/// Where an operand lies in shared memory. Its "rows" run along M or N.
class Descriptor {
public:
  Descriptor(uint64_t bits, bool isTransposed)
      : start(getField(bits, 0)), leading(getField(bits, 16)),
        stride(getField(bits, 32)), span(256 >> (bits >> 62)),
        isDepthMajor(!isTransposed) {
    if (bits >> 49 & 7 || !(bits >> 62))
      fail(Status::NotSupported, "descriptor ", Hex{bits},
           " has a base offset or no swizzle, which is not emulated");
  }

  /// Reads the fragments of the rows from 8 * `group`, at depths 0 and 8. Each
  /// comes with a row for each depth.
  void read(std::span<const Warp> warps, const Access &access, unsigned group,
            Fragment (&fragments)[2]) const {
    std::array<uint32_t, depth> chunks;
    for (unsigned half = 0; half < 2; ++half)
      for (unsigned i = 0; i < 8; ++i)
        chunks[8 * half + i] =
            swizzle(start + getOffset(group, half) + i * span, span);
    warps[0].block.shared.readForWgmma(warps, access, chunks, fragments);
    if (isDepthMajor)
      for (Fragment &fragment : fragments)
        fragment = transpose(fragment);
  }

private:
  static uint32_t getField(uint64_t bits, unsigned position) {
    return (bits >> position & 0x3fff) << 4;
  }

  uint32_t getOffset(unsigned group, unsigned half) const {
    if (isDepthMajor)
      return group * stride + half * 16;
    return group * 16 / span * leading + group * 16 % span + half * stride;
  }

  uint32_t start, leading, stride, span;
  bool isDepthMajor;
};

/// The sums stay in the layout of their registers. Eight lanes of one are a
/// host vector, which holds two rows by four columns of the same parity.
using Vector = float __attribute__((vector_size(32), may_alias));
using Quad = float __attribute__((vector_size(16)));
using Left = Vector[depth][4]; // Eight rows, in pairs.
using Right = Quad[depth][2];  // Eight columns, by parity.

template <float decode(uint32_t)>
Vector decodeRow(FragmentRow row) {
  Vector values;
  for (unsigned i = 0; i < 8; ++i)
    values[i] = decode(row[i]);
  return values;
}

template <float decode(uint32_t)>
void expandLeft(const Fragment (&fragments)[2], float scale, Left &left) {
  for (unsigned k = 0; k < depth; ++k) {
    Vector v = scale * decodeRow<decode>(fragments[k / 8][k % 8]);
    left[k][0] = __builtin_shufflevector(v, v, 0, 0, 0, 0, 1, 1, 1, 1);
    left[k][1] = __builtin_shufflevector(v, v, 2, 2, 2, 2, 3, 3, 3, 3);
    left[k][2] = __builtin_shufflevector(v, v, 4, 4, 4, 4, 5, 5, 5, 5);
    left[k][3] = __builtin_shufflevector(v, v, 6, 6, 6, 6, 7, 7, 7, 7);
  }
}

template <float decode(uint32_t)>
void expandRight(const Fragment (&fragments)[2], Right &right) {
  for (unsigned k = 0; k < depth; ++k) {
    Vector v = decodeRow<decode>(fragments[k / 8][k % 8]);
    right[k][0] = __builtin_shufflevector(v, v, 0, 2, 4, 6);
    right[k][1] = __builtin_shufflevector(v, v, 1, 3, 5, 7);
  }
}

/// Adds an 8x8 product to the registers of its even and its odd columns.
void accumulate(const Left &left, const Right &right, Lanes<uint32_t> &even,
                Lanes<uint32_t> &odd, bool keepsSums) {
  Vector *registers[] = {reinterpret_cast<Vector *>(even.data()),
                         reinterpret_cast<Vector *>(odd.data())};
  Vector sums[8];
#pragma GCC unroll 8
  for (unsigned i = 0; i < 8; ++i)
    sums[i] = keepsSums ? registers[i / 4][i % 4] : Vector{};
#pragma GCC unroll 2
  for (unsigned k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (unsigned i = 0; i < 8; ++i) {
      Quad b = right[k][i / 4];
      sums[i] += left[k][i % 4] *
                 __builtin_shufflevector(b, b, 0, 1, 2, 3, 0, 1, 2, 3);
    }
  }
#pragma GCC unroll 8
  for (unsigned i = 0; i < 8; ++i)
    registers[i / 4][i % 4] = sums[i];
}

uint64_t getUniform(std::span<Warp> warps, Register r, const char *name) {
  bool differs = false;
  for (Warp &warp : warps)
    for (uint32_t slot = r.slot; slot <= r.slot + r.isWide; ++slot)
      for (uint32_t value : warp.low({slot}))
        differs |= value != warps[0].low({slot})[0];
  if (differs)
    fail(Status::IllegalInstruction,
         "the threads of the warpgroup disagree on ", name);
  return warps[0].get(r, 0);
}

enum Literal { TransposesA, TransposesB, Sign };

/// The operands are the sums, A as four registers or a descriptor, B's
/// descriptor and scale-d. Modifiers::count is N / 8.
template <float decode(uint32_t), bool isLeftInRegisters>
void executeMultiply(Warp &last, const Instruction &instruction,
                     LaneMask lanes) {
  if (!convergeWholeWarp(last, lanes))
    return;
  std::span<Warp> warps = last.block.gatherWarpgroup(last);
  if (warps.empty())
    return;
  unsigned groups = instruction.modifiers.count;
  const Register *d = instruction.operands.data(), *a = d + 4 * groups;
  const Register *b = a + (isLeftInRegisters ? 4 : 1);
  bool keepsSums = getUniform(warps, b[1], "scale-d") & 1;

  Access access = warps[0].makeAccess(Access::WgmmaRead);
  access.clock = last.block.tick();
  access.agent = last.block.getWarpgroupAgent(last);
  access.lanes = allLanes;
  for (Warp &warp : warps)
    for (const Register *r = d; r < (isLeftInRegisters ? b : a); ++r)
      warp.wgmmaRegisters->lend(*r, r < a, access.clock, instruction.line);

  Fragment fragments[2];
  Right rights[widest / 8];
  Descriptor right(getUniform(warps, *b, "B's descriptor"),
                   instruction.literals[TransposesB]);
  for (unsigned group = 0; group < groups; ++group) {
    right.read(warps, access, group, fragments);
    expandRight<decode>(fragments, rights[group]);
  }
  std::optional<Descriptor> left;
  if (!isLeftInRegisters)
    left.emplace(getUniform(warps, *a, "A's descriptor"),
                 instruction.literals[TransposesA]);
  // Each warp has 16 rows. Registers 4n + 2h and the next hold the sums of its
  // rows from 8h and the columns from 8n.
  for (unsigned rows = 0; rows < 2 * warpgroupSize; ++rows) {
    Warp &warp = warps[rows / 2];
    unsigned half = rows % 2;
    if (isLeftInRegisters)
      for (unsigned step = 0; step < 2; ++step)
        fragments[step] =
            transpose(std::bit_cast<Fragment>(warp.low(a[2 * step + half])));
    else
      left->read({&warp, 1}, access, rows, fragments);
    Left expanded;
    expandLeft<decode>(fragments, instruction.literals[Sign], expanded);
    for (unsigned group = 0; group < groups; ++group)
      accumulate(expanded, rights[group], warp.low(d[4 * group + 2 * half]),
                 warp.low(d[4 * group + 2 * half + 1]), keepsSums);
  }
}

unsigned takeWidth(Statement &s) {
  for (unsigned width = 8; width <= widest; width += 8)
    if (s.accept("m64n" + std::to_string(width) + "k16"))
      return width;
  s.error("expected a shape from m64n8k16 to m64n256k16");
}

void multiply(Statement &s) {
  unsigned width = takeWidth(s);
  s.modifiers.count = width / 8;
  s.require("f32");
  bool isBFloat = s.require("f16 bf16");
  s.require(isBFloat ? "bf16" : "f16");
  s.outputs(width / 2, f32);
  bool isLeftInRegisters = s.atVector();
  isLeftInRegisters ? s.inputs(4, b32) : s.input(b64);
  s.input(b64);
  s.input(predicate);
  int sign = s.sign();
  sign *= s.sign();
  bool transposesA = !isLeftInRegisters && s.immediate(1);
  s.instruction.literals = {transposesA, s.immediate(1), sign};
  constexpr Executor executors[2][2] = {
      {executeMultiply<decodeF16, false>, executeMultiply<decodeF16, true>},
      {executeMultiply<decodeBF16, false>, executeMultiply<decodeBF16, true>}};
  s.instruction.execute = executors[isBFloat][isLeftInRegisters];
  s.instruction.role = Instruction::Wgmma;
}

void executeFence(Warp &warp, const Instruction &, LaneMask lanes) {
  if (convergeWholeWarp(warp, lanes))
    warp.wgmmaRegisters->fence();
}

void executeCommit(Warp &warp, const Instruction &, LaneMask lanes) {
  if (convergeWholeWarp(warp, lanes))
    warp.wgmmaRegisters->commit(warp.block.tick());
}

void executeWait(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  if (!convergeWholeWarp(warp, lanes))
    return;
  warp.order.synchronize(allLanes);
  warp.order.acquire(allLanes, warp.block.getWarpgroupAgent(warp),
                     warp.wgmmaRegisters->wait(instruction.literals[0]));
}

void takeWarpgroupModifiers(Statement &s) {
  s.requireHopper();
  s.require("sync");
  s.require("aligned");
}

void wgmma(Statement &s) {
  enum { Multiply, Fence, Commit, Wait };
  takeWarpgroupModifiers(s);
  s.getKernel().hasWgmma = true;
  unsigned kind = s.require("mma_async fence commit_group wait_group");
  if (kind == Multiply)
    return multiply(s);
  if (kind == Wait)
    s.instruction.literals = {s.immediate(1 << 16)};
  s.instruction.execute = kind == Fence    ? executeFence
                          : kind == Commit ? executeCommit
                                           : executeWait;
}

void executeSetRegisters(Warp &warp, const Instruction &instruction,
                         LaneMask lanes) {
  if (!convergeWholeWarp(warp, lanes))
    return;
  int change = instruction.literals[0] - warp.registerCount;
  bool increases = instruction.modifiers.mode;
  if (increases ? change < 0 : change > 0)
    fail(Status::IllegalInstruction, "setmaxnreg cannot ",
         increases ? "increase " : "decrease ", warp.registerCount,
         " registers to ", instruction.literals[0]);
  if (change > int(warp.block.spareRegisters))
    return warp.spin(lanes, /*repeats=*/true);
  warp.block.spareRegisters -= change;
  warp.registerCount += change;
  warp.block.noteProgress();
}

void setRegisters(Statement &s) {
  takeWarpgroupModifiers(s);
  s.getKernel().setsRegisters = true;
  s.modifiers.mode = s.require("dec inc");
  s.require("u32");
  uint32_t count = s.immediate(256);
  if (count < 24 || count % 8)
    s.error("the count must be a multiple of 8 from 24 to 256");
  s.instruction.literals = {count};
  s.instruction.execute = executeSetRegisters;
  s.instruction.role = Instruction::RegisterRequest;
}

} // namespace

InstructionTable getWarpgroupInstructions() {
  return {{"setmaxnreg", setRegisters}, {"wgmma", wgmma}};
}

} // namespace moe::emulator
