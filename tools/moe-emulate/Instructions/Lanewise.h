// Turns a function of one lane's values into a decoded instruction.

#ifndef MOE_EMULATE_INSTRUCTIONS_LANEWISE_H
#define MOE_EMULATE_INSTRUCTIONS_LANEWISE_H

#include "Machine/Warp.h"
#include "Ptx/Statement.h"

namespace moe::emulator {

template <typename T>
constexpr Type getType() {
  if constexpr (std::is_same_v<T, bool>)
    return predicate;
  else
    return {std::is_floating_point_v<T> ? Type::Float : Type::Bits,
            8 * sizeof(T)};
}

/// Reads an operand's lanes as values of type T.
template <typename T>
class Source {
public:
  Source(Warp &warp, const Instruction &instruction, unsigned operand)
      : low(warp.low(instruction.operands[operand]).data()) {}

  T operator[](unsigned lane) const {
    if constexpr (sizeof(T) == 8)
      return std::bit_cast<T>(low[lane] | uint64_t(low[warpSize + lane]) << 32);
    else if constexpr (std::is_same_v<T, bool>)
      return low[lane] & 1;
    else if constexpr (std::is_same_v<T, float>)
      return std::bit_cast<float>(low[lane]);
    else
      return T(low[lane]);
  }

private:
  const uint32_t *low;
};

template <>
class Source<Modifiers> {
public:
  Source(Warp &, const Instruction &instruction, unsigned)
      : modifiers(instruction.modifiers) {}
  Modifiers operator[](unsigned) const { return modifiers; }

private:
  Modifiers modifiers;
};

inline void writeLanes(Lanes<uint32_t> &to, LaneMask lanes,
                       const Lanes<uint32_t> &values) {
  if (lanes == allLanes)
    to = values;
  else
    for (unsigned i = 0; i < warpSize; ++i)
      to[i] = lanes & 1u << i ? values[i] : to[i];
}

/// Sets `lanes` of a register to `compute(lane)`. All lanes are computed first,
/// which lets the loop vectorise and the register be one of the inputs.
template <typename Compute>
void assign(Warp &warp, Register to, LaneMask lanes, Compute compute) {
  using T = decltype(compute(0));
  Lanes<uint32_t> low, high;
  for (unsigned i = 0; i < warpSize; ++i) {
    T value = compute(i);
    if constexpr (sizeof(T) == 8) {
      low[i] = std::bit_cast<uint64_t>(value);
      high[i] = std::bit_cast<uint64_t>(value) >> 32;
    } else if constexpr (std::is_same_v<T, float>) {
      low[i] = std::bit_cast<uint32_t>(value);
    } else {
      low[i] = value;
    }
  }
  writeLanes(warp.low(to), lanes, low);
  if (sizeof(T) == 8 && to.isWide)
    writeLanes(warp.high(to), lanes, high);
}

inline void broadcast(Warp &warp, Register to, LaneMask lanes, uint32_t value) {
  assign(warp, to, lanes, [=](unsigned) { return value; });
}

/// Calls `visit(value, lanes)` for each distinct value that a register holds.
template <typename Visit>
void forEachValue(Warp &warp, Register key, LaneMask lanes, Visit visit) {
  while (lanes) {
    warp.lane = std::countr_zero(lanes);
    uint64_t value = warp.get(key, warp.lane);
    LaneMask same = 0;
    for (unsigned lane = 0; lane < warpSize; ++lane)
      same |= LaneMask(warp.get(key, lane) == value) << lane;
    visit(value, same & lanes);
    lanes &= ~same;
  }
}

inline void doNothing(Warp &, const Instruction &, LaneMask) {}

namespace detail {
template <typename Function, typename Result, typename... Inputs, size_t... I>
Executor makeExecutor(Result (Function::*)(Inputs...) const,
                      std::index_sequence<I...>) {
  return [](Warp &warp, const Instruction &instruction, LaneMask lanes) {
    [&](Source<Inputs>... sources) {
      assign(warp, instruction.operands[0], lanes,
             [&](unsigned lane) { return Function()(sources[lane]...); });
    }(Source<Inputs>(warp, instruction, I + 1)...);
  };
}

template <typename Function, typename Result, typename... Inputs>
Executor makeExecutor(Result (Function::*call)(Inputs...) const) {
  return makeExecutor(call, std::index_sequence_for<Inputs...>());
}

template <typename Function, typename Result, typename... Inputs>
void readOperands(Statement &s, Result (Function::*)(Inputs...) const) {
  s.output(getType<Result>());
  ((std::is_same_v<Inputs, Modifiers> ? void() : s.input(getType<Inputs>())),
   ...);
}
} // namespace detail

/// Makes the instruction compute operand 0 from the others with a lambda that
/// captures nothing and may take Modifiers last. It also runs on inactive
/// lanes, so it must accept any input.
template <typename Function>
void executeLanewise(Statement &s, Function) {
  s.instruction.execute = detail::makeExecutor(&Function::operator());
}

/// The same, after reading the operands that the lambda's signature implies.
template <typename Function>
void lanewise(Statement &s, Function function) {
  detail::readOperands(s, &Function::operator());
  executeLanewise(s, function);
}

inline constexpr std::string_view integerTypes = "u16 u32 u64 s16 s32 s64";
inline constexpr std::string_view bitTypes = "b16 b32 b64";
inline constexpr std::string_view floatTypes = "f16 f16x2 bf16 bf16x2 f32 f64";
inline constexpr std::string_view scalarTypes =
    "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64";

/// Calls `decode` with a value of the unsigned type as wide as `type`.
template <typename Decode>
void withBits(Type type, Decode decode) {
  if (type.bits == 16)
    decode(uint16_t());
  else if (type.bits == 32)
    decode(uint32_t());
  else
    decode(uint64_t());
}

/// Calls `decode` with a value of the C++ integer type that matches `type`.
template <typename Decode>
void withInteger(Type type, Decode decode) {
  withBits(type, [&]<typename T>(T) {
    if (type.kind == Type::Signed)
      decode(std::make_signed_t<T>());
    else
      decode(T());
  });
}

/// Sign- or zero-extends the low bits that make a value of `type`.
inline uint64_t extend(uint64_t value, Type type) {
  unsigned unused = 64 - type.bits;
  return type.kind == Type::Signed ? int64_t(value << unused) >> unused
                                   : value << unused >> unused;
}

/// The current lane's value of an address operand.
inline uint64_t getAddress(Warp &warp, const Instruction &instruction,
                           unsigned operand, unsigned literal = 0) {
  Register base = instruction.operands[operand];
  uint64_t address = warp.get(base, warp.lane) + instruction.literals[literal];
  return base.isWide ? address : uint32_t(address);
}

/// The same for an operand that must point into shared memory.
inline uint64_t getSharedAddress(Warp &warp, const Instruction &instruction,
                                 unsigned operand, unsigned literal = 0) {
  Space space = instruction.modifiers.space;
  uint64_t address = getAddress(warp, instruction, operand, literal);
  resolveGeneric(space, address);
  if (space != Space::Shared)
    fail(Status::IllegalAddress, Hex{address}, " is not in shared memory");
  return address;
}

/// Returns whether an `.aligned` instruction, which takes the whole warp, can
/// run now.
inline bool convergeWholeWarp(Warp &warp, LaneMask lanes) {
  if (warp.live != allLanes)
    fail(Status::IllegalInstruction, "this instruction needs all 32 lanes, ",
         "but only ", Hex{warp.live}, " are running");
  return warp.converge(lanes, allLanes);
}

} // namespace moe::emulator

#endif
