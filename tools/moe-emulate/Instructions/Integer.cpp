// Integer arithmetic, logic and bit manipulation.

#include "Instructions/Lanewise.h"

#include <algorithm>

namespace moe::emulator {
namespace {

template <typename T>
constexpr unsigned bitsOf = 8 * sizeof(T);

template <typename T>
T multiplyHigh(T a, T b) {
  using Product = std::conditional_t<sizeof(T) == 8, __uint128_t, uint64_t>;
  return Product(a) * Product(b) >> bitsOf<T>;
}

uint64_t getLowMask(unsigned bits) {
  return bits >= 64 ? ~uint64_t(0) : (uint64_t(1) << bits) - 1;
}

/// Decodes `op.type d, a` or `op.type d, a, b`.
template <typename Op, typename T>
void bindOperator(Statement &s) {
  if constexpr (std::is_invocable_v<Op, T>)
    lanewise(s, [](T a) { return T(Op()(a)); });
  else
    lanewise(s, [](T a, T b) { return T(Op()(a, b)); });
}

template <typename Op>
void arithmetic(Statement &s) {
  withInteger(s.takeType(integerTypes),
              [&]<typename T>(T) { bindOperator<Op, T>(s); });
}

/// Decodes an operation that from sm_90 also takes pairs of 16-bit values.
template <typename Op>
void pairedArithmetic(Statement &s) {
  std::optional<unsigned> isSigned = s.choose("u16x2 s16x2");
  if (!isSigned)
    return arithmetic<Op>(s);
  s.requireTarget(90);
  auto bind = [&]<typename T>(T) {
    lanewise(s, [](uint32_t a, uint32_t b) {
      return uint32_t(Op()(T(a >> 16), T(b >> 16))) << 16 |
             uint16_t(Op()(T(a), T(b)));
    });
  };
  *isSigned ? bind(int16_t()) : bind(uint16_t());
}

template <typename Op>
struct Rectified {
  template <typename T>
  T operator()(T a, T b) {
    return std::max(Op()(a, b), T(0));
  }
};

template <typename Op>
void extremum(Statement &s) {
  s.accept("relu") ? pairedArithmetic<Rectified<Op>>(s)
                   : pairedArithmetic<Op>(s);
}

/// The operands are the result, two inputs, the carry in and the carry out.
template <typename Op>
void executeWithCarry(Warp &warp, const Instruction &instruction,
                      LaneMask lanes) {
  const std::vector<Register> &operands = instruction.operands;
  Type type{Type::Bits, instruction.modifiers.type.bits};
  forEachLane(lanes, [&](unsigned lane) {
    auto get = [&](unsigned operand) -> __uint128_t {
      return extend(warp.get(operands[operand], lane), type);
    };
    __uint128_t result = Op()(Op()(get(1), get(2)), get(3) & 1);
    warp.set(operands[0], lane, result);
    warp.set(operands[4], lane, result >> type.bits & 1);
  });
}

/// Decodes add and sub, or with `readsCarry` addc and subc.
template <typename Op, bool readsCarry>
void addOrSubtract(Statement &s) {
  bool writesCarry = s.accept("cc");
  if (!readsCarry && !writesCarry)
    return pairedArithmetic<Op>(s);
  Type type = s.modifiers.type = s.takeType("u32 s32 u64 s64");
  s.output(type);
  s.input(type);
  s.input(type);
  readsCarry ? s.carry() : s.implicit(0);
  writesCarry ? s.carry() : s.discard();
  s.instruction.execute = executeWithCarry<Op>;
}

template <typename Op, typename PredicateOp = Op>
void logic(Statement &s) {
  if (s.accept("pred"))
    return bindOperator<PredicateOp, bool>(s);
  withBits(s.takeType(bitTypes),
           [&]<typename T>(T) { bindOperator<Op, T>(s); });
}

struct Minimum {
  template <typename T>
  T operator()(T a, T b) {
    return std::min(a, b);
  }
};
struct Maximum {
  template <typename T>
  T operator()(T a, T b) {
    return std::max(a, b);
  }
};
struct Absolute {
  template <typename T>
  T operator()(T a) {
    return a > 0 ? a : -a;
  }
};
// Division by zero has an unspecified result and does not trap.
struct Divide {
  template <typename T>
  T operator()(T a, T b) {
    return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? -a : a / b;
  }
};
struct Remainder {
  template <typename T>
  T operator()(T a, T b) {
    return b == 0 ? T(-1) : a - Divide()(a, b) * b;
  }
};

/// Decodes mul, or with `hasAddend` mad.
template <bool hasAddend>
void multiply(Statement &s) {
  enum { Low, High, Wide };
  unsigned part = s.require("lo hi wide");
  Type type = s.takeType(part == Wide ? "u16 u32 s16 s32" : integerTypes);
  withInteger(type, [&]<typename T>(T) {
    auto bind = [&]<typename Op>(Op) {
      using R = decltype(Op()(T(), T()));
      if constexpr (hasAddend)
        lanewise(s, [](T a, T b, R c) { return R(Op()(a, b) + c); });
      else
        lanewise(s, [](T a, T b) { return Op()(a, b); });
    };
    using Double = std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>;
    if (part == Low)
      bind([](T a, T b) { return T(a * b); });
    else if (part == High)
      bind([](T a, T b) { return multiplyHigh(a, b); });
    else
      bind([](T a, T b) { return Double(a) * Double(b); });
  });
}

void shiftLeft(Statement &s) {
  withBits(s.takeType(bitTypes), [&]<typename T>(T) {
    lanewise(s, [](T a, uint32_t n) { return T(n < bitsOf<T> ? a << n : 0); });
  });
}

void shiftRight(Statement &s) {
  Type type = s.takeType("b16 b32 b64 u16 u32 u64 s16 s32 s64");
  withInteger(type, [&]<typename T>(T) {
    lanewise(s, [](T a, uint32_t n) {
      return T(n < bitsOf<T> ? a >> n : a >> (bitsOf<T> - 1) >> 1);
    });
  });
}

void funnelShift(Statement &s) {
  s.modifiers.mode = s.require("r l");
  s.modifiers.saturate = s.require("wrap clamp");
  s.require("b32");
  lanewise(s, [](uint32_t low, uint32_t high, uint32_t n, Modifiers m) {
    n = m.saturate ? std::min(n, 32u) : n & 31;
    return uint32_t((uint64_t(high) << 32 | low) >> (m.mode ? 32 - n : n));
  });
}

void permuteBytes(Statement &s) {
  s.require("b32");
  lanewise(s, [](uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result = 0;
    for (unsigned i = 0; i < 4; ++i, selectors >>= 4) {
      uint32_t byte = (selectors & 4 ? high : low) >> (selectors & 3) * 8 & 255;
      result |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return result;
  });
}

void extractField(Statement &s) {
  withInteger(s.takeType("u32 u64 s32 s64"), [&]<typename T>(T) {
    lanewise(s, [](T a, uint32_t position, uint32_t length) {
      position &= 255, length &= 255;
      T shifted = position < bitsOf<T> ? a >> position : -T(a >> 1 < 0);
      T mask = getLowMask(length), top = mask ^ T(getLowMask(length) >> 1);
      bool isNegative =
          std::is_signed_v<T> && length < bitsOf<T> && (shifted & top);
      return T(isNegative ? shifted | ~mask : shifted & mask);
    });
  });
}

void insertField(Statement &s) {
  withBits(s.takeType("b32 b64"), [&]<typename T>(T) {
    lanewise(s, [](T field, T base, uint32_t position, uint32_t length) {
      position &= 255;
      if (position >= bitsOf<T>)
        return base;
      T mask = getLowMask(length & 255) << position;
      return T((base & ~mask) | (field << position & mask));
    });
  });
}

void lookUpLogic(Statement &s) {
  s.require("b32");
  lanewise(s, [](uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
    uint32_t result = 0;
    for (unsigned row = 0; row < 8; ++row)
      if (table >> row & 1)
        result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
}

void countOnes(Statement &s) {
  withBits(s.takeType("b32 b64"), [&]<typename T>(T) {
    lanewise(s, [](T a) { return uint32_t(std::popcount(a)); });
  });
}

void countLeadingZeros(Statement &s) {
  withBits(s.takeType("b32 b64"), [&]<typename T>(T) {
    lanewise(s, [](T a) { return uint32_t(std::countl_zero(a)); });
  });
}

void findHighestBit(Statement &s) {
  s.modifiers.mode = s.accept("shiftamt");
  withInteger(s.takeType("u32 u64 s32 s64"), [&]<typename T>(T) {
    lanewise(s, [](T a, Modifiers m) {
      uint32_t width = std::bit_width(uint64_t(a >> 1 < 0 ? T(~a) : a));
      return m.mode && width ? bitsOf<T> - width : width - 1;
    });
  });
}

void reverseBits(Statement &s) {
  withBits(s.takeType("b32 b64"), [&]<typename T>(T) {
    lanewise(s, [](T a) {
      T result = 0;
      for (unsigned i = 0; i < bitsOf<T>; ++i)
        result = result << 1 | (a >> i & 1);
      return result;
    });
  });
}

void extendField(Statement &s) {
  s.modifiers.saturate = s.require("wrap clamp");
  withInteger(s.takeType("u32 s32"), [&]<typename T>(T) {
    lanewise(s, [](T a, uint32_t n, Modifiers m) {
      n = m.saturate ? std::min(n, 32u) : n & 31;
      return T(n ? T(a << (32 - n)) >> (32 - n) : 0);
    });
  });
}

void makeMask(Statement &s) {
  s.modifiers.saturate = s.require("wrap clamp");
  s.require("b32");
  lanewise(s, [](uint32_t position, uint32_t length, Modifiers m) {
    auto limit = [&](uint32_t n) {
      return m.saturate ? std::min(n, 32u) : n & 31;
    };
    return uint32_t(getLowMask(limit(length)) << limit(position));
  });
}

} // namespace

InstructionTable getIntegerInstructions() {
  return {
      {"abs", arithmetic<Absolute>},
      {"add", addOrSubtract<std::plus<>, false>},
      {"addc", addOrSubtract<std::plus<>, true>},
      {"and", logic<std::bit_and<>>},
      {"bfe", extractField},
      {"bfi", insertField},
      {"bfind", findHighestBit},
      {"bmsk", makeMask},
      {"brev", reverseBits},
      {"clz", countLeadingZeros},
      {"div", arithmetic<Divide>},
      {"lop3", lookUpLogic},
      {"mad", multiply<true>},
      {"max", extremum<Maximum>},
      {"min", extremum<Minimum>},
      {"mul", multiply<false>},
      {"neg", arithmetic<std::negate<>>},
      {"not", logic<std::bit_not<>, std::logical_not<>>},
      {"or", logic<std::bit_or<>>},
      {"popc", countOnes},
      {"prmt", permuteBytes},
      {"rem", arithmetic<Remainder>},
      {"shf", funnelShift},
      {"shl", shiftLeft},
      {"shr", shiftRight},
      {"sub", addOrSubtract<std::minus<>, false>},
      {"subc", addOrSubtract<std::minus<>, true>},
      {"szext", extendField},
      {"xor", logic<std::bit_xor<>>},
  };
}

} // namespace moe::emulator
