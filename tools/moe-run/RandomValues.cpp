// Generates gigabytes of random values in about the time that it takes to store
// them.

#include "RandomValues.h"

#include "llvm/Support/MathExtras.h"

#include <cmath>
#include <cstring>

using namespace moe;

/// Output number `value` of SplitMix64.
uint64_t moe::mixBits(uint64_t value) {
  value = (value + 1) * 0x9E3779B97F4A7C15;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

RandomValues::RandomValues(DType dtype, uint64_t entries, uint64_t seed)
    : elementBytes(getBitWidth(dtype) / 8), entries(entries),
      key(mixBits(seed)), table(entries * elementBytes) {}

RandomValues RandomValues::normal(DType dtype, double deviation,
                                  uint64_t seed) {
  RandomValues random(dtype, /*entries=*/4096, seed);
  auto uniform = [&](uint64_t i) { // In (0, 1].
    return double((mixBits(~random.key + i) >> 11) + 1) * 0x1p-53;
  };
  // The Box-Muller transform. Opposite pairs make the mean exactly 0, without
  // which the sums of a wide matmul would drift.
  std::vector<double> values;
  for (uint64_t i = 0; i < random.entries; i += 2) {
    double value = deviation * std::sqrt(-2 * std::log(uniform(i))) *
                   std::cos(2 * llvm::numbers::pi * uniform(i + 1));
    values.insert(values.end(), {value, -value});
  }
  convertElements(DType::F64, values.data(), dtype, random.table.data(),
                  values.size());
  return random;
}

RandomValues RandomValues::below(DType dtype, int64_t bound, uint64_t seed) {
  // A draw has 16 bits, and the largest value must fit the signed type.
  int64_t entries = std::min<int64_t>(bound, 1 << 16);
  RandomValues random(
      dtype, std::min(entries - 1, llvm::maxIntN(getBitWidth(dtype))) + 1,
      seed);
  for (uint64_t i = 0; i < random.entries; ++i) // Low bytes come first.
    std::memcpy(&random.table[i * random.elementBytes], &i,
                random.elementBytes);
  return random;
}

void RandomValues::advance() { key = mixBits(key); }

template <typename Element>
void RandomValues::generateAs(int64_t first, int64_t count, void *out) const {
  constexpr int drawsPerWord = 4;
  const char *values = table.data();
  uint64_t size = entries, base = key;
  auto *target = static_cast<char *>(out);
  auto put = [&](uint16_t draw) {
    std::memcpy(target, values + (draw * size >> 16) * sizeof(Element),
                sizeof(Element));
    target += sizeof(Element);
  };
  for (uint64_t i = first, end = first + count; i < end;) {
    uint64_t word = mixBits(base + i / drawsPerWord);
    if (i % drawsPerWord == 0 && i + drawsPerWord <= end) {
      put(word), put(word >> 16), put(word >> 32), put(word >> 48);
      i += drawsPerWord;
    } else {
      put(word >> 16 * (i++ % drawsPerWord));
    }
  }
}

void RandomValues::generate(int64_t first, int64_t count, void *out) const {
  switch (elementBytes) {
  case 1:
    return generateAs<uint8_t>(first, count, out);
  case 2:
    return generateAs<uint16_t>(first, count, out);
  case 4:
    return generateAs<uint32_t>(first, count, out);
  default:
    return generateAs<uint64_t>(first, count, out);
  }
}
