// Decodes and rounds PTX's floating-point formats.

#ifndef MOE_EMULATE_INSTRUCTIONS_FLOATFORMATS_H
#define MOE_EMULATE_INSTRUCTIONS_FLOATFORMATS_H

#include "Ptx/Program.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

namespace moe::emulator {

inline float decodeBF16(uint32_t bits) {
  return std::bit_cast<float>(bits << 16);
}

inline float decodeF16(uint32_t bits) {
  uint32_t shifted = (bits & 0x7fff) << 13;
  // Scaling fixes the exponent's bias, and normalises subnormals.
  uint32_t magnitude =
      (bits & 0x7c00) == 0x7c00
          ? shifted | 0x7f800000
          : std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112f);
  return std::bit_cast<float>(magnitude | (bits & 0x8000) << 16);
}

inline double decodeFloat(uint64_t bits, Type type) {
  if (type.bits == 16)
    return type.kind == Type::BFloat ? decodeBF16(bits) : decodeF16(bits);
  return type.bits == 32 ? std::bit_cast<float>(uint32_t(bits))
                         : std::bit_cast<double>(bits);
}

inline int getFractionBits(Type type) {
  return type == bf16 ? 7 : type == f16 ? 10 : type == f32 ? 23 : 52;
}

/// Rounds ±significand·2^exponent to `type`, and returns the bits.
inline uint64_t roundFloat(bool isNegative, uint64_t significand, int exponent,
                           Type type, Rounding rounding) {
  uint64_t sign = uint64_t(isNegative) << (type.bits - 1);
  if (!significand)
    return sign;
  int fractionBits = getFractionBits(type);
  int bias = (1 << (type.bits - fractionBits - 2)) - 1;
  int zeros = std::countl_zero(significand), leading = exponent + 63 - zeros;
  int scale = std::max(leading, 1 - bias);
  // The kept bits land in the high half, and the dropped ones in the low half.
  int dropped = std::min(63 - fractionBits + scale - leading, 100);
  __uint128_t aligned = __uint128_t(significand << zeros) << 64 >> dropped;
  uint64_t kept = aligned >> 64, rest = aligned, half = uint64_t(1) << 63;
  bool isNearest = rounding == Rounding::Nearest;
  bool isAway = rounding == (isNegative ? Rounding::Down : Rounding::Up);
  kept += isNearest ? rest > half - (kept & 1) : isAway && rest;
  uint64_t infinity = uint64_t(2 * bias + 1) << fractionBits;
  uint64_t bits = (uint64_t(scale + bias - 1) << fractionBits) + kept;
  return sign | std::min(bits, infinity - !(isNearest || isAway));
}

/// NaN becomes the GPU's, in which every bit but the sign is set.
inline uint64_t encodeFloat(double value, Type type, Rounding rounding) {
  if (std::isnan(value))
    return ~uint64_t(0) >> (65 - type.bits);
  auto bits = std::bit_cast<uint64_t>(value);
  int field = bits >> 52 & 0x7ff;
  uint64_t significand = (bits << 12 >> 12) | uint64_t(field != 0) << 52;
  return roundFloat(bits >> 63, significand, std::max(field, 1) - 1075, type,
                    std::isinf(value) ? Rounding::Nearest : rounding);
}

/// `.ftz`
template <typename T>
T flushSubnormal(T value, Type type) {
  T smallest = type == f16 ? 0x1p-14 : type == f64 ? DBL_MIN : FLT_MIN;
  return std::abs(value) < smallest ? std::copysign(T(0), value) : value;
}

/// `.relu` and `.sat`
template <typename T>
T clampResult(T value, Modifiers modifiers) {
  if (modifiers.saturate)
    return value > 0 ? std::min(value, T(1)) : 0;
  return modifiers.relu && value <= 0 ? 0 : value;
}

} // namespace moe::emulator

#endif
