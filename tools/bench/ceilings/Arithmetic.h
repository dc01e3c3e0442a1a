// Loops that keep a core's multiply-add units full.

#ifndef MOE_TOOLS_BENCH_ARITHMETIC_H
#define MOE_TOOLS_BENCH_ARITHMETIC_H

#include <cstdint>
#include <vector>

namespace moe::bench {

enum class Operands { F32, BF16 };

struct ArithmeticLoop {
  const char *instructions;
  Operands operands;
  int flopPerStep;
  void (*run)(int64_t steps);
};

/// The loops that this CPU can run.
std::vector<ArithmeticLoop> supportedArithmeticLoops();

} // namespace moe::bench

#endif // MOE_TOOLS_BENCH_ARITHMETIC_H
