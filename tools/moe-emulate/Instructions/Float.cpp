// Floating-point arithmetic. Approximate instructions give the host's result,
// which lies within their error bounds.

#include "Instructions/FloatFormats.h"
#include "Instructions/Lanewise.h"

#include <cfenv>

namespace moe::emulator {
namespace {

/// Applies `Op` to values of type T, with the modifiers' effects.
template <typename Op, typename T, typename... Inputs>
T compute(Type type, Modifiers m, Inputs... inputs) {
  auto flush = [&](T x) { return m.flush ? flushSubnormal(x, type) : x; };
  return flush(clampResult(T(Op()(flush(inputs)...)), m));
}

/// Computes in f64, which is precise enough to round only at the end.
template <typename Op, typename... Inputs>
uint16_t computeHalf(Modifiers m, Inputs... inputs) {
  Type type = m.type.element();
  return encodeFloat(compute<Op, double>(type, m, decodeFloat(inputs, type)...),
                     type, Rounding::Nearest);
}

template <typename T, size_t>
using Repeat = T;

template <typename Op, size_t... I>
void bindFormat(Statement &s, std::index_sequence<I...>) {
  Type type = s.modifiers.type;
  if (type == f32)
    lanewise(s, [](Repeat<float, I>... x, Modifiers m) {
      float result = compute<Op, float>(f32, m, x...);
      return std::isnan(result) ? std::bit_cast<float>(0x7fffffff) : result;
    });
  else if (type == f64)
    lanewise(s, [](Repeat<double, I>... x, Modifiers m) {
      return compute<Op, double>(f64, m, x...);
    });
  else if (type.isPair)
    lanewise(s, [](Repeat<uint32_t, I>... x, Modifiers m) {
      return uint32_t(computeHalf<Op>(m, x >> 16 ...)) << 16 |
             computeHalf<Op>(m, x...);
    });
  else
    lanewise(s, [](Repeat<uint16_t, I>... x, Modifiers m) {
      return computeHalf<Op>(m, x...);
    });
}

void executeWithRounding(Warp &warp, const Instruction &instruction,
                         LaneMask lanes) {
  constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(modes[int(instruction.modifiers.rounding)]);
  instruction.inner(warp, instruction, lanes);
  std::fesetround(FE_TONEAREST);
}

template <unsigned arity, typename Op>
void bind(Statement &s, std::string_view types, Op) {
  s.modifiers.type = s.takeType(types);
  s.modifiers.flush = s.accept("ftz");
  bindFormat<Op>(s, std::make_index_sequence<arity>());
  if (s.modifiers.rounding == Rounding::Nearest)
    return;
  if (s.modifiers.type.element().bits == 16)
    s.error("16-bit arithmetic rounds only to nearest");
  s.instruction.inner = s.instruction.execute;
  s.instruction.execute = executeWithRounding;
}

constexpr std::string_view roundings = "rn rz rm rp";

template <typename Op>
void arithmetic(Statement &s) {
  s.modifiers.rounding = Rounding(s.choose(roundings).value_or(0));
  s.modifiers.saturate = s.accept("sat");
  bind<2>(s, floatTypes, Op());
  if (s.modifiers.type.kind == Type::BFloat)
    s.requireTarget(90);
}

void multiplyAdd(Statement &s) {
  s.modifiers.rounding = Rounding(s.require(roundings));
  s.modifiers.saturate = s.accept("sat");
  s.modifiers.relu = s.accept("relu");
  bind<3>(s, floatTypes,
          [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

void divide(Statement &s) {
  // The fast division multiplies by a reciprocal, which can underflow.
  if (s.accept("approx"))
    return bind<2>(s, "f32", [](auto a, auto b) {
      return std::abs(b) > 0x1p126f ? a * (0 * (1 / b)) : a / b;
    });
  if (!s.accept("full"))
    s.modifiers.rounding = Rounding(s.require(roundings));
  bind<2>(s, "f32 f64", std::divides<>());
}

template <typename Op>
void roundedOrApproximate(Statement &s, Op op) {
  if (!s.accept("approx"))
    s.modifiers.rounding = Rounding(s.require(roundings));
  bind<1>(s, "f32 f64", op);
}

template <typename Op>
void approximate(Statement &s, std::string_view types, Op op) {
  s.require("approx");
  bind<1>(s, types, op);
}

template <bool isMax, bool keepsNaN>
struct Extremum {
  template <typename T>
  T operator()(T a, T b) const {
    if (std::isnan(a) || std::isnan(b))
      return std::isnan(a) == keepsNaN ? a : b;
    bool isLess = a < b || (a == b && std::signbit(a));
    return isLess == isMax ? b : a;
  }
};

template <bool isMax>
void extremum(Statement &s) {
  if (s.accept("NaN"))
    bind<2>(s, floatTypes, Extremum<isMax, true>());
  else
    bind<2>(s, floatTypes, Extremum<isMax, false>());
}

template <typename Decode>
void withFloat(Statement &s, Decode decode) {
  if (s.takeType("f32 f64") == f32)
    decode(float());
  else
    decode(double());
}

void copySign(Statement &s) {
  withFloat(s, [&]<typename T>(T) {
    lanewise(s, [](T sign, T value) { return std::copysign(value, sign); });
  });
}

void testProperty(Statement &s) {
  s.modifiers.mode =
      s.require("finite infinite number notanumber normal subnormal");
  withFloat(s, [&]<typename T>(T) {
    lanewise(s, [](T a, Modifiers m) {
      bool isSubnormal = std::fpclassify(a) == FP_SUBNORMAL;
      // PTX counts zero as normal.
      return std::array{std::isfinite(a),
                        std::isinf(a),
                        !std::isnan(a),
                        std::isnan(a),
                        std::isfinite(a) && !isSubnormal,
                        isSubnormal}[m.mode];
    });
  });
}

} // namespace

InstructionTable getFloatInstructions() {
  static constexpr std::string_view narrowTypes = "f16 f16x2 bf16 bf16x2 f32";
  return {
      {"abs",
       [](Statement &s) {
         bind<1>(s, floatTypes, [](auto a) { return std::abs(a); });
       }},
      {"add", arithmetic<std::plus<>>},
      {"copysign", copySign},
      {"cos",
       [](Statement &s) {
         approximate(s, "f32", [](auto a) { return std::cos(a); });
       }},
      {"div", divide},
      {"ex2",
       [](Statement &s) {
         approximate(s, narrowTypes, [](auto a) { return std::exp2(a); });
       }},
      {"fma", multiplyAdd},
      {"lg2",
       [](Statement &s) {
         approximate(s, "f32", [](auto a) { return std::log2(a); });
       }},
      {"mad", multiplyAdd},
      {"max", extremum<true>},
      {"min", extremum<false>},
      {"mul", arithmetic<std::multiplies<>>},
      {"neg", [](Statement &s) { bind<1>(s, floatTypes, std::negate<>()); }},
      {"rcp",
       [](Statement &s) {
         roundedOrApproximate(s, [](auto a) { return 1 / a; });
       }},
      {"rsqrt",
       [](Statement &s) {
         approximate(s, "f32 f64", [](auto a) { return 1 / std::sqrt(a); });
       }},
      {"sin",
       [](Statement &s) {
         approximate(s, "f32", [](auto a) { return std::sin(a); });
       }},
      {"sqrt",
       [](Statement &s) {
         roundedOrApproximate(s, [](auto a) { return std::sqrt(a); });
       }},
      {"sub", arithmetic<std::minus<>>},
      {"tanh",
       [](Statement &s) {
         approximate(s, narrowTypes, [](auto a) { return std::tanh(a); });
       }},
      {"testp", testProperty},
  };
}

} // namespace moe::emulator
