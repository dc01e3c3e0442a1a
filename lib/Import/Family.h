// What a row of the table of model families says.

#ifndef MOE_LIB_IMPORT_FAMILY_H
#define MOE_LIB_IMPORT_FAMILY_H

#include "Config.h"

#include "moe/Dialect/MoEOps.h"

namespace moe::importer {

template <typename T>
struct Sizes {
  T layers, hidden, width, experts, topK;
};

/// A flag that the config spells as one of two words.
struct Switch {
  Word word = "off";
  llvm::StringRef off = "off", on = "on";
};

/// Which layers have an MoE block. The first of these that the config gives
/// decides: `kinds`, `only`, or the rest.
struct LayerRule {
  llvm::StringRef kinds; // The key of a list, or a string, of layer kinds.
  llvm::StringRef only;  // The key of a list of the MoE layers.

  // Layer i is MoE if first <= i <= last and i = phase (mod step).
  Count first = 0;
  Count last = -1;
  Count step = 1;
  Count phase = -1;
  Count spread;           // With no step given, it is layers / spread.
  llvm::StringRef except; // The key of a list of dense layers.

  int64_t leastExperts = 1; // With fewer, every layer is dense.
  llvm::StringRef others = "is dense";
};

struct RouterRule {
  Flag logitBias = false;
  Number softCap;
  Word score = "softmax";
  Flag selectionBias = false;
  Switch grouped = {"on"};
  Count groups, keep;
  GroupScore groupScore = GroupScore::Top2;
  Flag normalize = true;
  bool alwaysNormalizesSoftmax = false;
  Renormalize normalizer = Renormalize::Sum;
  Number epsilon, p, scale;
  bool weighsInput = false;
};

/// hidden = function(min(gate, limit)) * (clip(up, limit) + upOffset), or
/// without a gate, function(up).
struct ActivationRule {
  Word function = {"hidden_act", "silu"};
  bool gated = true;
  Number slope; // If given, the function is x * sigmoid(slope * x).
  Number limit;
  bool limitsAfterFunction = false;
  double upOffset = 0;
};

/// The routed experts. The last three describe tensors that hold them all.
struct ExpertRule {
  ActivationRule activation;
  bool bias = false;
  Count latentWidth;
  bool outputBias = false;
  Layout layout = Layout::OutIn;
  bool eitherLayout = false;
  bool interleaved = false;
};

/// A dense expert for every token, `count` times `width` wide.
struct SharedRule {
  Count count = 0;
  Count width;       // By default a routed expert's.
  Word function;     // If given, replaces the routed experts'.
  Flag bias = false; // On the latent projections too.
  Number limit;      // If given, replaces the routed experts'; 0 is no limit.
  bool hasSigmoidGate = false;
  Switch averaged;
  bool isBesideModule = false; // In transformers, the block's owner adds it.
};

/// A result of the router, which a module may pass on.
enum class Routing { Logits, Weights, WeightsOverTopK };

/// What the block's module in transformers returns, and its router reports.
struct Outputs {
  bool keepsRows = false; // The result stays [tokens, hidden].
  std::optional<Routing> second;
  Routing logits = Routing::Logits;
};

/// An expert's tensors. A gated expert has `gateUp`, or else `gate` and `up`.
struct ExpertNames {
  llvm::StringRef gate, up, down, gateUp;
  bool flattened = false; // Each is [E * width, hidden].
};

/// How a family usually names its tensors. All but `block` follow the block's
/// name, and "../" steps out of the block.
struct Naming {
  llvm::StringRef block = "model.layers.{}.mlp.";
  llvm::StringRef router = "gate.weight";
  llvm::StringRef selectionBias = "gate.e_score_correction_bias";
  ExpertNames experts = {"experts.{}.gate_proj.weight",
                         "experts.{}.up_proj.weight",
                         "experts.{}.down_proj.weight"};
  llvm::StringRef sharedModule = "shared_experts.";
  ExpertNames shared = {"gate_proj.weight", "up_proj.weight",
                        "down_proj.weight"};
};

struct Family {
  llvm::StringRef types; // Values of `model_type`, joined by '|'.
  llvm::StringRef stack; // For models with several stacks of layers.
  Sizes<llvm::StringRef> keys;
  Sizes<std::optional<int64_t>> defaults;
  LayerRule layers;
  RouterRule router;
  ExpertRule experts;
  SharedRule shared;
  llvm::StringRef unsupported; // A key that must be absent, null or false.
  std::vector<Number> noise;   // Rates of jitter and dropout in training.
  Outputs outputs;
  Naming names;
};

llvm::ArrayRef<Family> getFamilies();

/// Every family's naming, and those that only transformers' modules use.
llvm::ArrayRef<Naming> getNamings();

} // namespace moe::importer

#endif // MOE_LIB_IMPORT_FAMILY_H
