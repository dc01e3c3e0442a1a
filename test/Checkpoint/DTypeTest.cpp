// Conversions between float types agree with APFloat's, bit for bit.

#include "moe/Checkpoint/DType.h"

#include "llvm/ADT/APFloat.h"

#include <gtest/gtest.h>

#include <cmath>

using namespace llvm;
using namespace moe;

static const fltSemantics &semanticsOf(DType dtype) {
  if (dtype == DType::F64 || dtype == DType::F32)
    return dtype == DType::F64 ? APFloat::IEEEdouble() : APFloat::IEEEsingle();
  return dtype == DType::BF16 ? APFloat::BFloat() : APFloat::IEEEhalf();
}

static APFloat viaAPFloat(APFloat value, DType to) {
  bool inexact;
  value.convert(semanticsOf(to), APFloat::rmNearestTiesToEven, &inexact);
  return value;
}

static testing::AssertionResult converts(const APFloat &value, DType from,
                                         DType to) {
  uint64_t in = value.bitcastToAPInt().getZExtValue(), out = 0;
  convertElements(from, &in, to, &out, 1);
  APFloat actual(semanticsOf(to), APInt(getBitWidth(to), out));
  if (value.isNaN() ? actual.isNaN()
                    : actual.bitwiseIsEqual(viaAPFloat(value, to)))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << getDTypeName(from).str() << " bits " << in << " gave "
         << getDTypeName(to).str() << " bits " << out;
}

TEST(DType, ConvertsEveryNarrowValue) {
  for (DType from : {DType::BF16, DType::F16})
    for (DType to : {DType::F64, DType::F32, DType::BF16, DType::F16})
      for (uint32_t bits = 0; bits < 1 << 16; ++bits)
        ASSERT_TRUE(
            converts(APFloat(semanticsOf(from), APInt(16, bits)), from, to));
}

TEST(DType, RoundsOnceAtAndBesideEveryTie) {
  for (DType to : {DType::BF16, DType::F16}) {
    auto valueOf = [&](uint32_t bits) {
      return APFloat(semanticsOf(to), APInt(16, bits)).convertToDouble();
    };
    for (uint32_t bits = 0; std::isfinite(valueOf(bits)); ++bits) {
      // After the largest value comes the tie that overflows.
      double step = std::isinf(valueOf(bits + 1))
                        ? valueOf(bits) - valueOf(bits - 1)
                        : valueOf(bits + 1) - valueOf(bits);
      double tie = valueOf(bits) + step / 2;
      for (double value :
           {tie, -tie, std::nextafter(tie, 0), std::nextafter(tie, INFINITY)}) {
        ASSERT_TRUE(converts(APFloat(value), DType::F64, to));
        ASSERT_TRUE(converts(APFloat(float(value)), DType::F32, to));
      }
    }
    EXPECT_TRUE(converts(APFloat(1e300), DType::F64, to));
  }
}
