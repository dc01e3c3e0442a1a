// Finds each stage's fastest plan that gives the right results.

#ifndef MOE_TOOLS_RUN_TUNER_H
#define MOE_TOOLS_RUN_TUNER_H

#include "Timer.h"

namespace moe {

/// The plan that every stage can have, and that the others are judged by.
inline constexpr llvm::StringLiteral generalPlan = "general";

struct Trial {
  enum class Status { NotRun, Excluded, Passed, Rejected, Faulted };

  std::string plan;
  Status status = Status::NotRun;
  /// Why it was rejected or faulted.
  std::string reason;
  /// Of the whole layer, if it passed.
  std::optional<Timing> timing;
};

/// All stages with one description.
struct StageTrials {
  /// Null if no plan has passed.
  const Trial *findBest() const;

  std::string stage;
  int64_t rows;
  /// The first is the cost model's choice.
  std::vector<Trial> trials;
};

/// Gives each description its trials, of which one is of the general plan.
std::vector<StageTrials> planTrials(llvm::ArrayRef<Candidates> stages,
                                    llvm::ArrayRef<std::string> excludedPlans);

class Tuner {
public:
  /// Compiles the text of a module. It is called on several threads at once.
  using Compiler = std::function<llvm::Expected<std::string>(
      llvm::StringRef source, const Tuning &)>;

  /// `execution` has the arguments of `layer`, and poisons what runs write.
  Tuner(const Layer &layer, Execution &execution, Timer &timer,
        Compiler compiler, int threads, llvm::raw_ostream &table)
      : layer(layer), execution(execution), timer(timer),
        compiler(std::move(compiler)), threads(threads), table(table) {}

  /// Runs the trials, and prints each as it goes. After an error, which a fault
  /// is, they show how far it got.
  llvm::Error runTrials(llvm::MutableArrayRef<StageTrials> stages);

  /// Times the layer with the cost model's plans, unless one has not passed.
  llvm::Expected<std::optional<Timing>>
  timeDefaults(llvm::ArrayRef<StageTrials> stages);

private:
  llvm::Expected<Layer> build(mlir::ModuleOp source, llvm::StringRef text,
                              const Tuning &tuning) const;
  llvm::Expected<Layer> build(mlir::ModuleOp source,
                              const Tuning &tuning) const;
  /// Returns the results of the first run of `variant`.
  llvm::Expected<Tensors> start(const Layer &variant);
  llvm::Error compare(llvm::ArrayRef<Tensor> results, const Tuning &tuning);
  llvm::Expected<bool> differsAtNearTies(const Tuning &tuning);
  llvm::Expected<Timing> checkAndTime(llvm::Expected<Layer> variant,
                                      const Tuning &tuning);
  llvm::Error runTrials(StageTrials &stage);

  const Layer &layer;
  Execution &execution;
  Timer &timer;
  Compiler compiler;
  int threads;
  llvm::raw_ostream &table;

  /// The best plans of the stages that are done, and the general one elsewhere.
  Tuning baseline;
  /// The results of the baseline, once it has run.
  std::optional<Tensors> expected;
};

} // namespace moe

#endif // MOE_TOOLS_RUN_TUNER_H
