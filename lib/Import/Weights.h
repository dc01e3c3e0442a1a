// The tensors of one MoE block, as the checkpoint names and stores them.

#ifndef MOE_LIB_IMPORT_WEIGHTS_H
#define MOE_LIB_IMPORT_WEIGHTS_H

#include "Layer.h"

#include "moe/Checkpoint/Checkpoint.h"
#include "moe/Import/Import.h"

namespace moe::importer {

using Weight = TensorDescription;

struct Linear {
  Weight matrix;
  std::optional<Weight> bias;
  Layout layout;
};

/// A gated expert without `gate` has both projections in `up`.
struct ExpertWeights {
  std::optional<Linear> gate;
  Linear up, down;
  bool interleaved = false;
};

struct Weights {
  DType dtype; // Of x and y.
  Linear router;
  std::optional<Weight> selectionBias;
  ExpertWeights routed;
  std::optional<Linear> toLatent, fromLatent;
  std::optional<ExpertWeights> shared;
  std::optional<Linear> sharedGate;
  std::optional<Weight> outputBias;
};

/// Finds the tensors of `layer` in `checkpoint`, and checks them.
llvm::Expected<Weights> findWeights(const Checkpoint &checkpoint,
                                    const Family &family, const Layer &layer,
                                    const ImportOptions &options);

/// Gives the tensors that a checkpoint of `family` usually has for `layer`.
Weights assumeWeights(DType dtype, const Family &family, const Layer &layer,
                      const ImportOptions &options);

} // namespace moe::importer

#endif // MOE_LIB_IMPORT_WEIGHTS_H
