// Noise, from integer arithmetic and correctly rounded float ops alone, so that
// every target and the reference give the same bits.

#include "Decompose.h"

#include <numbers>

using namespace mlir;
using namespace moe;

static Value word(GenericBuilder &b, uint32_t bits) {
  return b.i32(llvm::bit_cast<int32_t>(bits));
}

static Value highWord(GenericBuilder &b, Value pair) {
  Value shift = b.constant(b.getI64IntegerAttr(32));
  return b.toI32(arith::ShRUIOp::create(b, pair, shift));
}

/// The first word of Philox-4x32-10 (Salmon and others, 2011), for an i64 key.
static Value philox(GenericBuilder &b, Value key,
                    std::array<Value, 4> counter) {
  constexpr int rounds = 10;
  constexpr uint32_t multipliers[] = {0xD2511F53, 0xCD9E8D57};
  constexpr uint32_t keySteps[] = {0x9E3779B9, 0xBB67AE85};
  std::array keys{b.toI32(key), highWord(b, key)};
  for (int round = 0; round < rounds; ++round) {
    std::array<Value, 4> next;
    for (size_t half : {0, 1}) {
      size_t other = 1 - half;
      auto product = arith::MulUIExtendedOp::create(
          b, counter[2 * other], word(b, multipliers[other]));
      Value keyed = arith::XOrIOp::create(b, counter[2 * half + 1], keys[half]);
      next[2 * half] = arith::XOrIOp::create(b, product.getHigh(), keyed);
      next[2 * half + 1] = product.getLow();
      keys[half] = b.add(keys[half], word(b, keySteps[half]));
    }
    counter = next;
  }
  return counter[0];
}

/// -log(x) for a positive, normal x. `math.log` is libm's in the reference.
static Value negatedLog(GenericBuilder &b, Value x) {
  // x = 2^e · m, with m from √½ to √2.
  constexpr int fractionBits = 23;
  Value bits = arith::BitcastOp::create(b, b.getI32Type(), x);
  Value least =
      b.i32(llvm::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2));
  Value e =
      arith::ShRSIOp::create(b, b.subtract(bits, least), b.i32(fractionBits));
  Value m = arith::BitcastOp::create(
      b, b.getF32Type(),
      b.subtract(bits, b.multiply(e, b.i32(1 << fractionBits))));

  // -log m = 2 atanh s, whose series reaches f32's precision in five terms.
  Value one = b.f32(1), numerator = b.subtract(one, m);
  Value s = b.divide(numerator, b.add(one, m));
  Value square = b.multiply(s, s), series = b.f32(2.0f / 9);
  for (float degree : {7.0f, 5.0f, 3.0f, 1.0f}) {
    series = b.multiply(series, square);
    series = b.add(series, b.f32(2 / degree));
  }
  Value octaves = arith::SIToFPOp::create(b, b.getF32Type(), e);
  Value whole = b.multiply(octaves, b.f32(std::numbers::ln2_v<float>));
  return b.subtract(b.multiply(s, series), whole);
}

Value moe::emitUniform(GenericBuilder &b, Value seed, uint32_t stream,
                       Value token, Value column) {
  Value key = b.at(seed, b.index(0)), offset = b.at(seed, b.index(1));
  Value place = b.add(offset, b.convert(token, b.getI64Type()));
  Value bits = philox(
      b, key,
      {b.toI32(place), highWord(b, place), b.toI32(column), word(b, stream)});
  // An odd multiple of 2^-24, which is exact and neither 0 nor 1.
  Value top = arith::ShRUIOp::create(b, bits, b.i32(8));
  Value odd = arith::OrIOp::create(b, top, b.i32(1));
  Value whole = arith::SIToFPOp::create(b, b.getF32Type(), odd);
  return b.multiply(whole, b.f32(0x1p-24f));
}

Value moe::emitGumbel(GenericBuilder &b, Value uniform) {
  return negatedLog(b, negatedLog(b, uniform));
}

Value moe::expandRandom(GenericBuilder &b, RandomOp op) {
  return b.map(b.sizes(op.getLike()), b.getF32Type(), {}, [&](ValueRange) {
    Value token = b.position(0), column = b.position(1);
    Value noise = emitUniform(b, op.getSeed(), op.getStream(), token, column);
    if (op.getGumbel())
      return emitGumbel(b, noise);
    if (!op.getFrom())
      return noise;
    APFloat width = *op.getTo() - *op.getFrom();
    noise = b.multiply(noise, b.f32(width.convertToFloat()));
    return b.add(noise, b.constant(op.getFromAttr()));
  });
}
