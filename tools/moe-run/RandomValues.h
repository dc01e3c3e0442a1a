// Random tensors, in which each element depends only on a seed and its index.

#ifndef MOE_TOOLS_RUN_RANDOMVALUES_H
#define MOE_TOOLS_RUN_RANDOMVALUES_H

#include "moe/Checkpoint/DType.h"

#include <vector>

namespace moe {

/// Draws from a table of values, which is several times as fast as computing
/// and rounding each one.
class RandomValues {
public:
  /// Floats, normally distributed about 0.
  static RandomValues normal(DType dtype, double deviation, uint64_t seed);
  /// Integers from 0 up to, but not including, `bound`.
  static RandomValues below(DType dtype, int64_t bound, uint64_t seed);

  /// Moves on to another tensor of the same distribution.
  void advance();

  /// Writes `count` elements, starting with element `first` of the tensor.
  void generate(int64_t first, int64_t count, void *out) const;

private:
  RandomValues(DType dtype, uint64_t entries, uint64_t seed);

  template <typename Element>
  void generateAs(int64_t first, int64_t count, void *out) const;

  unsigned elementBytes;
  uint64_t entries, key;
  std::vector<char> table;
};

/// Scrambles a number, so that neighbours give unrelated seeds.
uint64_t mixBits(uint64_t value);

} // namespace moe

#endif // MOE_TOOLS_RUN_RANDOMVALUES_H
