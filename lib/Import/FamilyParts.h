// The keys, rules and names that several rows of the table share.

#ifndef MOE_LIB_IMPORT_FAMILYPARTS_H
#define MOE_LIB_IMPORT_FAMILYPARTS_H

#include "Family.h"

namespace moe::importer::parts {

using llvm::StringRef;

inline constexpr std::nullopt_t none = std::nullopt;

inline Sizes<StringRef> keys(StringRef width, StringRef experts,
                             StringRef topK = "num_experts_per_tok") {
  return {"num_hidden_layers", "hidden_size", width, experts, topK};
}

inline constexpr StringRef denseWidth = "intermediate_size";
inline constexpr StringRef moeWidth = "moe_intermediate_size";
inline constexpr StringRef localExperts = "num_experts|num_local_experts";
inline constexpr StringRef numExperts = "num_local_experts|num_experts";
inline constexpr StringRef routedExperts = "num_local_experts|n_routed_experts";

inline LayerRule denseFirst(int64_t count) {
  return {.first = {"first_k_dense_replace", count}};
}

/// Layers as `mlp_layer_types` lists them, or else all from `first` on.
inline LayerRule listedOrFrom(Count first) {
  return {.kinds = "mlp_layer_types", .first = first};
}

inline LayerRule listedOrDenseFirst(int64_t count) {
  return listedOrFrom(denseFirst(count).first);
}

inline LayerRule qwenLayers() {
  return {.step = {"decoder_sparse_step", 1}, .except = "mlp_only_layers"};
}

inline RouterRule qwenRouter(bool normalize) {
  return {.normalize = {"norm_topk_prob", normalize}};
}

inline RouterRule deepseekV2Router() {
  return {
      .grouped = {{"topk_method", "greedy"}, "greedy", "group_limited_greedy"},
      .groups = {"n_group", none},
      .keep = {"topk_group", none},
      .groupScore = GroupScore::Max,
      .normalize = false,
      .scale = {"routed_scaling_factor", 1}};
}

struct DeepseekV3Defaults {
  double scale = 1;
  int64_t groups = 1, keep = 1;
  bool normalize = true;
  StringRef score = "sigmoid";
  bool selectionBias = true;
};

inline RouterRule deepseekV3Router(DeepseekV3Defaults defaults = {}) {
  return {.score = defaults.score,
          .selectionBias = defaults.selectionBias,
          .groups = {"n_group", defaults.groups},
          .keep = {"topk_group", defaults.keep},
          .normalize = {"norm_topk_prob", defaults.normalize},
          .epsilon = 1e-20,
          .scale = {"routed_scaling_factor", defaults.scale}};
}

inline RouterRule biasedSigmoidRouter(Number scale = {}, Number epsilon = {}) {
  return {.score = "sigmoid",
          .selectionBias = true,
          .epsilon = epsilon,
          .scale = scale};
}

inline ActivationRule gptOssActivation(Number slope = 1.702, Number limit = 7) {
  return {.function = "silu", .slope = slope, .limit = limit, .upOffset = 1};
}

inline SharedRule deepseekShared(std::optional<int64_t> count,
                                 Flag bias = false) {
  return {.count = {"n_shared_experts", count}, .bias = bias};
}

inline SharedRule qwenShared(std::optional<int64_t> width) {
  return {.count = 1,
          .width = {"shared_expert_intermediate_size", width},
          .hasSigmoidGate = true};
}

inline SharedRule graniteShared(int64_t width) {
  return {.count = 1,
          .width = {"shared_intermediate_size", width},
          .isBesideModule = true};
}

inline std::vector<Number> mixtralNoise() {
  return {{"router_jitter_noise", 0}};
}

inline std::vector<Number> switchNoise() {
  return {{"router_jitter_noise", 0.01}, {"dropout_rate", 0.1}};
}

inline constexpr ExpertNames stacked = {.up = "experts.up_proj",
                                        .down = "experts.down_proj",
                                        .gateUp = "experts.gate_up_proj"};
inline constexpr ExpertNames numbered = {
    "experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight"};
inline constexpr ExpertNames graniteLinears = {.down = "output_linear.weight",
                                               .gateUp = "input_linear.weight"};

inline constexpr StringRef sparseBlock = "model.layers.{}.block_sparse_moe.";
inline constexpr StringRef feedForward = "model.layers.{}.feed_forward.";
inline constexpr StringRef nestedBlock = "model.language_model.layers.{}.mlp.";

inline constexpr Naming mixtralNames = {.block = sparseBlock,
                                        .selectionBias =
                                            "e_score_correction_bias",
                                        .experts = numbered};
inline constexpr Naming qwenNames = {.sharedModule = "shared_expert."};
inline constexpr Naming gptOssNames = {.router = "router.weight",
                                       .experts = stacked};
inline constexpr Naming graniteNames = {.block = sparseBlock,
                                        .router = "router.layer.weight",
                                        .experts = graniteLinears,
                                        .sharedModule = "../shared_mlp.",
                                        .shared = graniteLinears};

inline Naming switchNames(StringRef block) {
  return {.block = block,
          .router = "router.classifier.weight",
          .experts = {.up = "experts.expert_{}.wi.weight",
                      .down = "experts.expert_{}.wo.weight"}};
}

} // namespace moe::importer::parts

#endif // MOE_LIB_IMPORT_FAMILYPARTS_H
