// What one MoE block computes, once its family's rules have read the config.

#ifndef MOE_LIB_IMPORT_LAYER_H
#define MOE_LIB_IMPORT_LAYER_H

#include "Family.h"

#include "moe/Import/Import.h"

namespace moe::importer {

enum class Function { Silu, Gelu, GeluTanh, Relu, SquaredRelu };

/// A resolved `ActivationRule`, and the expert's other settings.
struct Expert {
  int64_t width;
  bool gated, bias;
  Function function;
  double slope;
  std::optional<double> limit;
  bool limitsAfterFunction;
  double upOffset;
};

/// The steps from logits to routes; see `moe.gate`.
struct Router {
  bool logitBias;
  std::optional<double> softCap;
  int64_t topK;
  Score score;
  bool selectionBias;
  std::optional<int64_t> groups, keep;
  GroupScore groupScore = GroupScore::Max;
  Renormalize renormalize = Renormalize::None;
  std::optional<double> epsilon, p, scale;
  bool weighsInput;
};

struct Layer {
  int64_t hidden, experts;
  Router router;
  Expert routed;
  std::optional<int64_t> latentWidth; // Of the routed experts' rows.
  bool latentBias;
  std::optional<Expert> shared;
  bool sharedHasSigmoidGate, sharedIsAveraged;
  bool outputBias;
  Outputs outputs;
  bool returnsLogits;
};

llvm::Expected<Layer> describeLayer(const Family &family,
                                    const llvm::json::Object &config,
                                    const ImportOptions &options);

} // namespace moe::importer

#endif // MOE_LIB_IMPORT_LAYER_H
