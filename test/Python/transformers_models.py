"""A tiny random model of every MoE type in transformers, which runs forward and backward."""

import re
from pathlib import Path

import torch
import transformers
from model_cases import CASES as IMPORTED
from model_cases import Case, text
from tiny_models import HIDDEN, build_model

BATCH, LENGTH, VOCABULARY = 2, 7, 16


def rope(*sections):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": list(sections),
        }
    }


GEMMA = {"top_k_experts": 3, "head_dim": 16}
DIFFUSION = {
    "text_config": GEMMA,
    "vision_config": {"model_type": "gemma4_vision"},
    "canvas_length": LENGTH,
}
ERNIE_VL = text(moe_intermediate_size=[14, 10], **rope(3, 3, 2))
NLLB = {
    **dict.fromkeys(["encoder_sparse_step", "decoder_sparse_step", "decoder_attention_heads"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    "decoder_ffn_dim": HIDDEN,
}

# The importer's cases, but for those that vary only how a checkpoint is stored.
CASES = {
    name: case
    for name, case in IMPORTED.items()
    if case.dtype == "float32" and not name.endswith(("-in_memory", "-encoder", "-decoder"))
} | {
    "axk1": Case("AXK1ForCausalLM"),
    "diffusion_gemma": Case("DiffusionGemmaForBlockDiffusion", DIFFUSION),
    "ernie4_5_vl_moe": Case("Ernie4_5_VLMoeForConditionalGeneration", ERNIE_VL),
    "gemma4": Case(
        "Gemma4ForCausalLM", {**GEMMA, "enable_moe_block": True, "vocab_size_per_layer_input": 16}
    ),
    "inkling": Case(
        "InklingForCausalLM", {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
    ),
    "longcat_flash": Case(
        "LongcatFlashForCausalLM", {"zero_expert_num": 4, "expert_ffn_hidden_size": 14}
    ),
    "nllb_moe": Case("NllbMoeForConditionalGeneration", NLLB),
    "phimoe": Case("PhimoeForCausalLM", {"num_experts_per_tok": 2}),
    # Its subclass for generation fails when asked for the router's logits.
    "switch_transformers": Case("SwitchTransformersModel"),
    "vitpose_backbone": Case("VitPoseBackbone", {"part_features": 8, "image_size": (32, 32)}),
    "zaya": Case("ZayaForCausalLM", {"num_experts_per_tok": 1}),
}

# What the rest of a model needs in order to run.
RUNNABLE = {
    "dbrx": {"attn_config": {"clip_qkv": 8.0}},
    "glm4v_moe": text(**rope(2, 1, 1)),
    "granitemoehybrid": {"mamba_d_state": 4, "mamba_chunk_size": 8},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "step3p7": text(sliding_window=4),
}


def find_moe_types():
    """The folders of the installed transformers that define experts."""
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    pattern = re.compile(r"self\.experts = |self\.experts: |self\.router_gate = ")
    return {source.parent.name for source in sources if pattern.search(source.read_text())}


def merge(fields, more):
    nested = {key: merge(fields.get(key, {}), more[key]) for key in more if key.endswith("_config")}
    return fields | more | nested


def build(name, **fields):
    """Gives the model of a case, in eval mode and with the eager experts."""
    case = CASES[name]
    more = merge(RUNNABLE.get(name.partition("-")[0], {}), fields)
    model = build_model(case.model_class, merge(case.config, more))
    if case.stack == "thinker":
        model = model.thinker
    elif case.stack == "talker":
        model = model.talker.model
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and re.search(r"expert|rout|gate|mlp|ffn|moe", key):
                # Large enough to reach every clamp, and for a bias to change the choice.
                tensor.normal_(std=0.7 if "gate_up" in key else 0.25)
    return model


def make_inputs(model):
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        pixels = torch.randn(BATCH, 3, *model.config.image_size, generator=generator)
        return {"pixel_values": pixels, "dataset_index": torch.arange(BATCH)}
    if "Talker" in type(model).__name__:
        return {"inputs_embeds": torch.randn(BATCH, LENGTH, HIDDEN, generator=generator)}
    ids = torch.randint(1, VOCABULARY, (BATCH, LENGTH), generator=generator)
    has_decoder = model.config.is_encoder_decoder or "Diffusion" in type(model).__name__
    return {"input_ids": ids, "use_cache": False} | (
        {"decoder_input_ids": ids} if has_decoder else {}
    )


def run_step(model, **options):
    """Gives the logits, the router's too if asked for, and every gradient, by name."""
    model.zero_grad()
    outputs = model(**make_inputs(model), **options)
    results = {
        "logits": outputs[0][-1] if "feature_maps" in outputs else outputs.get("logits", outputs[0])
    }
    for key, value in outputs.items():
        if key.endswith("router_logits"):
            results |= {f"{key}.{layer}": logits for layer, logits in enumerate(value)}
    generator = torch.Generator().manual_seed(2)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in results.values())
    loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # An expert with no tokens has no gradient in some models, and zeros in others.
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            results[f"grad.{name}"] = gradient
    return {name: tensor.detach() for name, tensor in results.items()}
