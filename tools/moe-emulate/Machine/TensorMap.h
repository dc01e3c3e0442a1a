// The emulator's encoding of a CUtensorMap, and the shared-memory swizzle.

#ifndef MOE_EMULATE_MACHINE_TENSORMAP_H
#define MOE_EMULATE_MACHINE_TENSORMAP_H

#include <array>
#include <cstdint>

namespace moe::emulator {

/// Axes are innermost first, and strides are in bytes.
struct TensorMap {
  static constexpr unsigned maxRank = 5, bytes = 128, alignment = 64;
  static constexpr uint64_t validTag = 0x70616d726f736e74;

  uint64_t tag = validTag, address = 0;
  std::array<uint64_t, maxRank> sizes{}, strides{};
  std::array<uint16_t, maxRank> box{};
  uint8_t rank = 0;
  uint8_t swizzleBytes = 16;
  bool fillsWithNaN = false;
};
static_assert(sizeof(TensorMap) <= TensorMap::bytes);

/// Where a swizzle over `span` bytes puts a shared address. It permutes 16-byte
/// chunks by the number of their 128-byte row: with a span of 128, chunk 2 of
/// row 3 goes to chunk 2 ^ 3. A span of 16 changes nothing.
inline uint32_t swizzle(uint32_t address, unsigned span) {
  return address ^ (address >> 3 & (span - 16));
}

} // namespace moe::emulator

#endif
