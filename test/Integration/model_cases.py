"""The tiny models that test moe-import: at least one for each row of its table of families."""

from dataclasses import dataclass, field

from tiny_models import LAYERS


@dataclass
class Case:
    model_class: str
    config: dict = field(default_factory=dict)
    stack: str = ""
    dtype: str = "float32"
    sharded: bool = False
    # Saves the tensors under the names and in the shapes that transformers holds in memory.
    in_memory: bool = False
    # Set where the IR has a form that no earlier case has. Other cases run on the CPU alone.
    on_cuda: bool = False
    layer: int = LAYERS - 1


def text(**fields):
    return {"text_config": fields}


KINDS = {"mlp_layer_types": ["sparse", "dense", "dense", "sparse"]}
ATTENTION = {"layer_types": ["full_attention"] * LAYERS}
DBRX = {"attn_config": {"rope_theta": 1e4}}
NEMOTRON = {"layers_block_type": ["mlp", "moe", "full_attention", "moe"]}
OMNI = {"talker_config": {"spatial_merge_size": 2, **text(shared_expert_intermediate_size=22)}}
QWEN4 = text(layer_types=["linear_attention"] * LAYERS)
STEP_LIMITS = text(swiglu_limits=[0, 0, 0, 1.25], swiglu_limits_shared=[0, 0, 0, 0.75])
SWITCH = "SwitchTransformersForConditionalGeneration"

CASES = {
    "afmoe": Case("AfmoeForCausalLM"),
    "aria": Case("AriaForConditionalGeneration", text(hidden_act="gelu"), on_cuda=True),
    "axk2": Case("AXK2ForCausalLM", {"n_group": None, "topk_group": None, "moe_layer_freq": 3}),
    "cohere2_moe": Case("Cohere2MoeForCausalLM", {"first_k_dense_replace": 2}),
    "cohere2_moe-sigmoid": Case(
        "Cohere2MoeForCausalLM",
        {"expert_selection_fn": "sigmoid", "shared_expert_combination_strategy": "sum"},
    ),
    "dbrx": Case("DbrxForCausalLM", DBRX, on_cuda=True),
    "dbrx-no_norm": Case(
        "DbrxForCausalLM",
        {**DBRX, "ffn_config": {"moe_normalize_expert_weights": None}},
    ),
    "deepseek_ocr2": Case("DeepseekOcr2ForConditionalGeneration", text(**KINDS)),
    "deepseek_v2": Case("DeepseekV2ForCausalLM", on_cuda=True),
    "deepseek_v2-greedy": Case("DeepseekV2ForCausalLM", {"topk_method": "greedy"}),
    "deepseek_v3": Case("DeepseekV3ForCausalLM", sharded=True),
    "deepseek_v3-bf16": Case(
        "DeepseekV3ForCausalLM", {"norm_topk_prob": True}, dtype="bfloat16", on_cuda=True
    ),
    "deepseek_v32": Case("DeepseekV32ForCausalLM"),
    "deepseek_v4": Case("DeepseekV4ForCausalLM", on_cuda=True),
    "dots1": Case("Dots1ForCausalLM"),
    "ernie4_5_moe": Case("Ernie4_5_MoeForCausalLM", on_cuda=True),
    "ernie4_5_moe-in_memory": Case("Ernie4_5_MoeForCausalLM", in_memory=True),
    "exaone_moe": Case("ExaoneMoeForCausalLM"),
    "flex_olmo": Case("FlexOlmoForCausalLM", {"hidden_act": "gelu_pytorch_tanh"}, on_cuda=True),
    "glm4_moe": Case("Glm4MoeForCausalLM"),
    "glm4_moe_lite": Case("Glm4MoeLiteForCausalLM", KINDS),
    "glm4v_moe": Case("Glm4vMoeForConditionalGeneration"),
    "glm5_next": Case("Glm5NextForConditionalGeneration"),
    "glm_moe_dsa": Case("GlmMoeDsaForCausalLM"),
    "gpt_oss": Case("GptOssForCausalLM"),
    "gpt_oss-bf16": Case("GptOssForCausalLM", dtype="bfloat16", sharded=True, on_cuda=True),
    "granitemoe": Case("GraniteMoeForCausalLM"),
    "granitemoe_swa": Case("GraniteMoeSWAForCausalLM"),
    "granitemoehybrid": Case("GraniteMoeHybridForCausalLM"),
    "granitemoeshared": Case("GraniteMoeSharedForCausalLM", on_cuda=True),
    "hunyuan_v1_moe": Case("HunYuanMoEV1ForCausalLM", {"head_dim": 16, "moe_topk": [1, 2, 4, 3]}),
    "hy_v3": Case("HYV3ForCausalLM"),
    "hy_v4": Case("HYV4ForCausalLM"),
    "jamba": Case("JambaForCausalLM", {"expert_layer_period": 3, "expert_layer_offset": 0}),
    "jetmoe": Case("JetMoeForCausalLM", {"activation_function": "quick_gelu"}, on_cuda=True),
    "kimi_k25": Case("Kimi_K25ForConditionalGeneration"),
    "kimi_linear": Case("KimiLinearForCausalLM"),
    "laguna": Case("LagunaForCausalLM", on_cuda=True),
    "lfm2_moe": Case("Lfm2MoeForCausalLM", ATTENTION),
    "lfm2_moe-no_bias": Case(
        "Lfm2MoeForCausalLM", {**ATTENTION, "use_expert_bias": False, "norm_topk_prob": True}
    ),
    "llama4": Case("Llama4ForConditionalGeneration"),
    "llama4_text-bf16": Case(
        "Llama4ForCausalLM", {"moe_layers": [0, 3]}, dtype="bfloat16", on_cuda=True
    ),
    "mellum": Case("MellumForCausalLM", KINDS),
    "mimo_v2_flash": Case("MiMoV2FlashForCausalLM"),
    "minimax": Case("MiniMaxForCausalLM"),
    "minimax_m2": Case("MiniMaxM2ForCausalLM"),
    "minimax_m3_vl": Case(
        "MiniMaxM3SparseForConditionalGeneration", text(moe_layer_freq=[0, 1, 0, 1])
    ),
    "minimax_m3_vl_text": Case("MiniMaxM3VLForCausalLM", in_memory=True),
    "mistral4": Case("Mistral4ForCausalLM"),
    "mixtral": Case("MixtralForCausalLM", sharded=True, on_cuda=True),
    "mixtral-in_memory": Case("MixtralForCausalLM", in_memory=True),
    "nemotron_h": Case("NemotronHForCausalLM", NEMOTRON, in_memory=True),
    "nemotron_h-latent": Case(
        "NemotronHForCausalLM", {**NEMOTRON, "moe_latent_size": 10}, on_cuda=True
    ),
    "olmoe": Case("OlmoeForCausalLM"),
    "openai_privacy_filter": Case("OpenAIPrivacyFilterForTokenClassification"),
    "qwen2_moe": Case("Qwen2MoeForCausalLM"),
    "qwen2_moe-f16": Case("Qwen2MoeForCausalLM", dtype="float16", on_cuda=True),
    "qwen3_5_moe": Case("Qwen3_5MoeForConditionalGeneration"),
    "qwen3_moe": Case("Qwen3MoeForCausalLM"),
    "qwen3_moe-bf16": Case("Qwen3MoeForCausalLM", dtype="bfloat16", sharded=True, on_cuda=True),
    "qwen3_next": Case("Qwen3NextForCausalLM"),
    "qwen3_omni_moe-talker": Case("Qwen3OmniMoeForConditionalGeneration", OMNI, "talker"),
    "qwen3_omni_moe-thinker": Case("Qwen3OmniMoeForConditionalGeneration", OMNI, "thinker"),
    "qwen3_vl_moe": Case("Qwen3VLMoeForConditionalGeneration"),
    "qwen4_exp": Case("Qwen4ExpForConditionalGeneration", QWEN4),
    "solar_open": Case("SolarOpenForCausalLM"),
    "step3p7": Case("Step3p7ForConditionalGeneration", STEP_LIMITS),
    "switch_transformers-decoder": Case(SWITCH, stack="decoder", layer=4),
    "switch_transformers-encoder": Case(SWITCH, stack="encoder", on_cuda=True),
}
