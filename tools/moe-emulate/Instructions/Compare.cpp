// Comparison and selection.

#include "Instructions/FloatFormats.h"
#include "Instructions/Lanewise.h"

namespace moe::emulator {
namespace {

/// A comparison is the set of outcomes for which it holds. It is kept in
/// Modifiers::mode, and the truth table that combines it in the literals.
enum Outcome : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

constexpr std::string_view comparableTypes =
    "b16 b32 b64 u16 u32 u64 s16 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64";

template <typename T>
bool holds(T a, T b, unsigned outcomes) {
  return outcomes & (a < b    ? Less
                     : a == b ? Equal
                     : a > b  ? Greater
                              : Unordered);
}

void takeComparison(Statement &s, Type type) {
  // Each name's position is its set of outcomes.
  if (type.isFloat())
    s.modifiers.mode =
        1 + s.require("lt eq le gt ne ge num nan ltu equ leu gtu neu geu");
  else if (auto index = s.choose("lo eq ls hi ne hs"))
    s.modifiers.mode = 1 + *index;
  else
    s.modifiers.mode = 1 + s.require("lt eq le gt ne ge");
  s.modifiers.flush = type.isFloat() && s.accept("ftz");
  s.modifiers.sourceType = type;
  if (type.kind == Type::BFloat)
    s.requireTarget(90);
}

/// Reads `a, b[, {!}c]`, and returns whether `c` is there.
bool readInputs(Statement &s) {
  constexpr int truthTables[] = {0b1000, 0b1110, 0b0110};
  std::optional<unsigned> combiner = s.choose("and or xor");
  s.instruction.literals.push_back(truthTables[combiner.value_or(0)]);
  s.input(s.modifiers.sourceType);
  s.input(s.modifiers.sourceType);
  if (combiner)
    s.condition();
  else
    s.implicit(1);
  return combiner.has_value();
}

/// The general form. Returns the results for both halves of a pair, or else
/// for the comparison and its complement.
std::array<bool, 2> evaluate(Warp &warp, const Instruction &instruction,
                             unsigned lane) {
  const Modifiers &m = instruction.modifiers;
  Type type = m.sourceType.element();
  auto inputs = instruction.operands.end() - 3;
  auto compare = [&](unsigned shift) {
    uint64_t a = extend(warp.get(inputs[0], lane) >> shift, type);
    uint64_t b = extend(warp.get(inputs[1], lane) >> shift, type);
    auto decode = [&](uint64_t bits) {
      double value = decodeFloat(bits, type);
      return m.flush ? flushSubnormal(value, type) : value;
    };
    return type.isFloat()              ? holds(decode(a), decode(b), m.mode)
           : type.kind == Type::Signed ? holds<int64_t>(a, b, m.mode)
                                       : holds(a, b, m.mode);
  };
  bool other = (warp.get(inputs[2], lane) & 1) != m.negate;
  auto combine = [&](bool result) {
    return bool(instruction.literals[0] >> (2 * result + other) & 1);
  };
  bool first = compare(0);
  return {combine(first), combine(m.sourceType.isPair ? compare(16) : !first)};
}

/// The common form: one result, not combined.
template <typename T>
void executeSimple(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Source<T> a(warp, instruction, 2), b(warp, instruction, 3);
  unsigned outcomes = instruction.modifiers.mode;
  assign(warp, instruction.operands[0], lanes,
         [&](unsigned lane) { return holds(a[lane], b[lane], outcomes); });
}

void setPredicate(Statement &s) {
  Type type = s.takeType(comparableTypes);
  takeComparison(s, type);
  s.output(predicate);
  bool hasSecond = s.secondOutput();
  bool isSimple = !readInputs(s) && !hasSecond && !s.modifiers.flush;
  Executor &execute = s.instruction.execute;
  if (isSimple && type == f32)
    execute = executeSimple<float>;
  else if (isSimple && !type.isFloat())
    withInteger(type, [&]<typename T>(T) { execute = executeSimple<T>; });
  else
    execute = [](Warp &warp, const Instruction &instruction, LaneMask lanes) {
      forEachLane(lanes, [&](unsigned lane) {
        auto [first, second] = evaluate(warp, instruction, lane);
        warp.set(instruction.operands[0], lane, first);
        warp.set(instruction.operands[1], lane, second);
      });
    };
}

void executeSet(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  const Modifiers &m = instruction.modifiers;
  uint32_t truth = m.type.isFloat()
                       ? encodeFloat(1, m.type.element(), Rounding::Nearest)
                   : m.sourceType.isPair ? 0xffff
                                         : ~0u;
  forEachLane(lanes, [&](unsigned lane) {
    auto [first, second] = evaluate(warp, instruction, lane);
    warp.set(instruction.operands[0], lane,
             first * truth | (m.sourceType.isPair && second) * truth << 16);
  });
}

void set(Statement &s) {
  s.modifiers.type = s.takeType("u16 u32 s16 s32 f16 f16x2 bf16 bf16x2 f32");
  takeComparison(s, s.takeType(comparableTypes));
  s.output(s.modifiers.type);
  readInputs(s);
  s.instruction.execute = executeSet;
}

void select(Statement &s) {
  Type type = s.takeType(scalarTypes);
  s.output(type);
  s.input(type);
  s.input(type);
  s.input(predicate);
  withBits(type, [&]<typename T>(T) {
    executeLanewise(s, [](T a, T b, bool first) { return first ? a : b; });
  });
}

} // namespace

InstructionTable getCompareInstructions() {
  return {{"selp", select}, {"set", set}, {"setp", setPredicate}};
}

} // namespace moe::emulator
