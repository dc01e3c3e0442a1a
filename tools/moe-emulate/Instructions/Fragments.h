// The 8x8 matrices of 16-bit values from which tensor-core operands are built.

#ifndef MOE_EMULATE_INSTRUCTIONS_FRAGMENTS_H
#define MOE_EMULATE_INSTRUCTIONS_FRAGMENTS_H

#include "Instructions/FloatFormats.h"

#include <array>

namespace moe::emulator {

/// Lane 4g + q holds columns 2q and 2q + 1 of row g, so these are also the
/// bytes of a register. In shared memory each row is a 16-byte chunk.
using FragmentRow = uint16_t __attribute__((vector_size(16)));
using Fragment = std::array<FragmentRow, 8>;

inline Fragment transpose(Fragment rows) {
  // Interleaving the two halves rotates an element's 6-bit index by one.
  for (unsigned pass = 0; pass < 3; ++pass) {
    Fragment last = rows;
    for (unsigned i = 0; i < 4; ++i) {
      rows[2 * i] = __builtin_shufflevector(last[i], last[i + 4], 0, 8, 1, 9, 2,
                                            10, 3, 11);
      rows[2 * i + 1] = __builtin_shufflevector(last[i], last[i + 4], 4, 12, 5,
                                                13, 6, 14, 7, 15);
    }
  }
  return rows;
}

} // namespace moe::emulator

#endif
