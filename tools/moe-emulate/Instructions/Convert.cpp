// Moves and conversions between types and between address spaces.

#include "Instructions/FloatFormats.h"
#include "Instructions/Lanewise.h"

namespace moe::emulator {
namespace {

void executePack(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  const Modifiers &m = instruction.modifiers;
  Type part{Type::Bits, uint8_t(m.type.bits / m.count)};
  Lanes<uint64_t> whole{};
  for (unsigned i = 0; i < m.count; ++i) {
    Source<uint32_t> source(warp, instruction, 1 + i);
    for (unsigned lane = 0; lane < warpSize; ++lane)
      whole[lane] |= extend(source[lane], part) << i * part.bits;
  }
  assign(warp, instruction.operands[0], lanes,
         [&](unsigned lane) { return whole[lane]; });
}

void executeUnpack(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  const Modifiers &m = instruction.modifiers;
  Register whole = instruction.operands.back();
  for (unsigned i = 0; i < m.count; ++i) {
    unsigned position = i * m.type.bits / m.count;
    auto &half = position < 32 ? warp.low(whole) : warp.high(whole);
    assign(warp, instruction.operands[i], lanes,
           [&](unsigned lane) { return half[lane] >> position % 32; });
  }
}

void move(Statement &s) {
  if (s.accept("pred"))
    return lanewise(s, [](bool a) { return a; });
  Type type = s.modifiers.type = s.takeType(scalarTypes);
  if (s.atVector())
    s.outputs(std::nullopt, type);
  else
    s.output(type);
  bool isUnpack = s.modifiers.count > 1;
  if (!isUnpack && s.atVector())
    s.inputs(std::nullopt, type);
  else
    s.input(type);
  if (s.modifiers.count == 1)
    s.instruction.role = Instruction::Move;
  if (s.modifiers.count > 1)
    s.instruction.execute = isUnpack ? executeUnpack : executePack;
  else
    withBits(type,
             [&]<typename T>(T) { executeLanewise(s, [](T a) { return a; }); });
}

uint64_t getLargest(Type type) {
  return ~uint64_t(0) >> (64 - type.bits + (type.kind == Type::Signed));
}

uint64_t getSmallest(Type type) {
  return type.kind == Type::Signed ? ~getLargest(type) : 0;
}

uint64_t integerToInteger(uint64_t bits, Modifiers m) {
  uint64_t value = extend(bits, m.sourceType);
  if (!m.saturate)
    return extend(value, m.type);
  if (m.sourceType.kind == Type::Signed && int64_t(value) < 0)
    return std::max<int64_t>(value, getSmallest(m.type));
  return std::min(value, getLargest(m.type));
}

uint64_t integerToFloat(uint64_t bits, Modifiers m) {
  uint64_t value = extend(bits, m.sourceType);
  bool isNegative = m.sourceType.kind == Type::Signed && int64_t(value) < 0;
  if (m.saturate)
    return encodeFloat(!isNegative && value, m.type, m.rounding);
  return roundFloat(isNegative, isNegative ? -value : value, 0, m.type,
                    m.rounding);
}

/// Decodes a float and, if Modifiers::mode says so, rounds it to an integer.
double readFloat(uint64_t bits, Modifiers m) {
  double value = decodeFloat(bits, m.sourceType);
  if (m.flush && m.sourceType == f32)
    value = flushSubnormal(value, f32);
  if (!m.mode)
    return value;
  return m.rounding == Rounding::Nearest ? std::nearbyint(value)
         : m.rounding == Rounding::Zero  ? std::trunc(value)
         : m.rounding == Rounding::Down  ? std::floor(value)
                                         : std::ceil(value);
}

uint64_t floatToInteger(uint64_t bits, Modifiers m) {
  double value = readFloat(bits, m);
  if (std::isnan(value)) {
    bool givesZero = m.sourceType != f64 && m.type.bits != 64;
    return givesZero ? 0 : extend(uint64_t(1) << (m.type.bits - 1), m.type);
  }
  if (value >= double(getLargest(m.type)))
    return getLargest(m.type);
  if (value <= double(int64_t(getSmallest(m.type))))
    return getSmallest(m.type);
  return value < 0 ? uint64_t(int64_t(value)) : uint64_t(value);
}

uint64_t floatToFloat(uint64_t bits, Modifiers m) {
  double value = clampResult(readFloat(bits, m), m);
  if (m.flush && m.type == f32)
    value = flushSubnormal(value, f32);
  return encodeFloat(value, m.type.element(), m.rounding);
}

template <uint64_t convert(uint64_t, Modifiers)>
void bind(Statement &s) {
  if (s.modifiers.sourceType.bits == 64)
    executeLanewise(s, [](uint64_t a, Modifiers m) { return convert(a, m); });
  else
    executeLanewise(s, [](uint32_t a, Modifiers m) { return convert(a, m); });
}

void takeRounding(Statement &s) {
  Modifiers &m = s.modifiers;
  Type to = m.type.element(), from = m.sourceType;
  if (from.isFloat() && (!to.isFloat() || to == from)) {
    std::optional<unsigned> index = s.choose("rni rzi rmi rpi");
    if (!index && to != from)
      s.error("expected an integer rounding modifier");
    m.mode = index.has_value();
    m.rounding = Rounding(index.value_or(0));
  } else if (to.isFloat()) {
    constexpr std::string_view roundings = "rn rz rm rp";
    bool mustRound = !from.isFloat() || to.bits < from.bits;
    m.rounding = Rounding(mustRound ? s.require(roundings)
                                    : s.choose(roundings).value_or(0));
  }
}

void convert(Statement &s) {
  constexpr std::string_view types =
      "u8 u16 u32 u64 s8 s16 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64";
  Modifiers &m = s.modifiers;
  Type to = m.type = s.takeType(types);
  Type from = m.sourceType = s.takeType(to.isPair ? "f32" : types);
  if (from.isPair)
    s.error("cannot convert from a pair");
  takeRounding(s);
  m.flush = s.accept("ftz");
  m.saturate = s.accept("sat");
  m.relu = to.isFloat() && s.accept("relu");
  s.output(to, Width::AtLeast);
  s.input(from, Width::AtLeast);
  if (to.isPair) {
    s.input(from);
    executeLanewise(s, [](uint32_t high, uint32_t low, Modifiers m) {
      return uint32_t(floatToFloat(high, m) << 16 | floatToFloat(low, m));
    });
  } else if (to == f32 && from == bf16 && !m.flush && !m.saturate) {
    executeLanewise(s, [](uint32_t a) { return decodeBF16(a); });
  } else if (from.isFloat()) {
    to.isFloat() ? bind<floatToFloat>(s) : bind<floatToInteger>(s);
  } else {
    to.isFloat() ? bind<integerToFloat>(s) : bind<integerToInteger>(s);
  }
}

void convertAddress(Statement &s) {
  s.modifiers.mode = s.accept("to");
  if (s.takeSpace() == Space::Generic)
    s.error("expected a state space");
  s.require("u64");
  lanewise(s, [](uint64_t address, Modifiers m) {
    return m.mode ? address - getWindow(m.space) : address + getWindow(m.space);
  });
}

} // namespace

InstructionTable getConvertInstructions() {
  return {{"cvt", convert}, {"cvta", convertAddress}, {"mov", move}};
}

} // namespace moe::emulator
