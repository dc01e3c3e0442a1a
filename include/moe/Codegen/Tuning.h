// Measured choices of kernels, which override the cost model's.

#ifndef MOE_CODEGEN_TUNING_H
#define MOE_CODEGEN_TUNING_H

#include "llvm/Support/Error.h"

#include <optional>
#include <string>
#include <vector>

namespace moe {

/// The plan for every stage with one description.
struct PlanChoice {
  /// The stage's types and sizes, as `moe-compile --emit=plan` prints them.
  std::string stage;
  /// The choice holds for this many rows of the stage, and for all counts
  /// between the same two powers of two. Without, it holds for every count.
  std::optional<int64_t> rows;
  std::string plan;
  /// Where it was measured, if that is known.
  std::string device;
};

struct Tuning {
  static llvm::Expected<Tuning> parse(llvm::StringRef text);
  static llvm::Expected<Tuning> read(llvm::StringRef path);
  std::string print() const;

  /// A later one overrides an earlier one.
  std::vector<PlanChoice> choices;
};

/// The plans that a stage can have, for some number of tokens.
struct Candidates {
  struct Plan {
    std::string name;
    /// It also does the next matmul stage's work, so that one's plan is idle.
    bool takesNextMatmul = false;
  };

  std::string stage;
  int64_t rows;
  /// The first is the cost model's choice.
  std::vector<Plan> plans;
};

} // namespace moe

#endif // MOE_CODEGEN_TUNING_H
