// Names and sizes of element types, and conversions between the float types.

#include "moe/Checkpoint/DType.h"

#include "llvm/ADT/STLExtras.h"

#include <bit>
#include <cassert>
#include <cmath>
#include <cstring>

using namespace llvm;
using namespace moe;

static_assert(std::endian::native == std::endian::little,
              "safetensors data is little-endian and is copied as it is");

namespace {

struct Description {
  DType dtype;
  StringLiteral name;
  unsigned bits;
};

constexpr Description descriptions[] = {
    {DType::F64, "F64", 64},       {DType::F32, "F32", 32},
    {DType::BF16, "BF16", 16},     {DType::F16, "F16", 16},
    {DType::I64, "I64", 64},       {DType::I32, "I32", 32},
    {DType::I16, "I16", 16},       {DType::I8, "I8", 8},
    {DType::U64, "U64", 64},       {DType::U32, "U32", 32},
    {DType::U16, "U16", 16},       {DType::U8, "U8", 8},
    {DType::Bool, "BOOL", 8},      {DType::C64, "C64", 64},
    {DType::F8E4M3, "F8_E4M3", 8}, {DType::F8E4M3FNUZ, "F8_E4M3FNUZ", 8},
    {DType::F8E5M2, "F8_E5M2", 8}, {DType::F8E5M2FNUZ, "F8_E5M2FNUZ", 8},
    {DType::F8E8M0, "F8_E8M0", 8}, {DType::F6E2M3, "F6_E2M3", 6},
    {DType::F6E3M2, "F6_E3M2", 6}, {DType::F4, "F4", 4},
};

const Description &describe(DType dtype) {
  return *find_if(descriptions,
                  [&](const Description &it) { return it.dtype == dtype; });
}

/// A 16-bit float that converts to and from double, which holds every other
/// float exactly. APFloat does the same, but too slowly for a layer's weights.
template <int FractionBits>
class NarrowFloat {
  static constexpr int bias = (1 << (14 - FractionBits)) - 1;
  static constexpr int droppedBits = 52 - FractionBits;
  static constexpr uint64_t rebias = uint64_t(1023 - bias) << FractionBits;
  static constexpr uint16_t signBit = 0x8000;
  static constexpr uint16_t leastNormal = 1 << FractionBits;
  static constexpr uint16_t infinity = signBit - leastNormal;
  static constexpr double leastSubnormal =
      std::bit_cast<double>((rebias << droppedBits)) * 2 / leastNormal;

  static uint16_t encode(double magnitude) {
    if (std::isnan(magnitude))
      return infinity | leastNormal >> 1;
    if (magnitude < leastSubnormal * leastNormal)
      return std::lrint(magnitude / leastSubnormal);
    auto wide = std::bit_cast<uint64_t>(magnitude);
    uint64_t odd = wide >> droppedBits & 1;
    wide += (uint64_t(1) << (droppedBits - 1)) - 1 + odd;
    return std::min<uint64_t>((wide >> droppedBits) - rebias, infinity);
  }

  static double decode(uint16_t magnitude) {
    if (magnitude >= infinity)
      return magnitude == infinity ? INFINITY : NAN;
    if (magnitude < leastNormal)
      return magnitude * leastSubnormal;
    return std::bit_cast<double>((magnitude + rebias) << droppedBits);
  }

  uint16_t bits;

public:
  NarrowFloat() = default;
  explicit NarrowFloat(double value)
      : bits(std::signbit(value) * signBit | encode(std::fabs(value))) {}
  explicit operator double() const {
    return std::copysign(decode(bits & ~signBit), int16_t(bits));
  }
};

/// Calls `body` with a value of the C++ type of `dtype`, if it is a float.
template <typename Body>
bool visitFloat(DType dtype, Body body) {
  switch (dtype) {
  case DType::F64:
    return body(double());
  case DType::F32:
    return body(float());
  case DType::BF16:
    return body(NarrowFloat<7>());
  case DType::F16:
    return body(NarrowFloat<10>());
  default:
    return false;
  }
}

} // namespace

StringRef moe::getDTypeName(DType dtype) { return describe(dtype).name; }

unsigned moe::getBitWidth(DType dtype) { return describe(dtype).bits; }

std::optional<DType> moe::parseDType(StringRef name) {
  for (const Description &description : descriptions)
    if (description.name == name)
      return description.dtype;
  return std::nullopt;
}

bool moe::canConvert(DType from, DType to) {
  if (from == to)
    return getBitWidth(from) % 8 == 0;
  auto yes = [](auto) { return true; };
  return visitFloat(from, yes) && visitFloat(to, yes);
}

void moe::convertElements(DType from, const void *in, DType to, void *out,
                          int64_t count) {
  assert(canConvert(from, to));
  const auto *source = static_cast<const char *>(in);
  auto *target = static_cast<char *>(out);
  if (from == to) {
    std::copy_n(source, count * (getBitWidth(from) / 8), target);
    return;
  }
  visitFloat(from, [&]<typename From>(From) {
    return visitFloat(to, [&]<typename To>(To) {
      for (int64_t i = 0; i < count; ++i) {
        From value;
        std::memcpy(&value, source + i * sizeof(From), sizeof(From));
        auto result = static_cast<To>(static_cast<double>(value));
        std::memcpy(target + i * sizeof(To), &result, sizeof(To));
      }
      return true;
    });
  });
}
