"""Builds a tiny random model of any MoE family with transformers, and runs one of its blocks."""

import copy
import dataclasses
import re

import torch
import transformers

HIDDEN, LAYERS, EXPERTS, TOP_K = 32, 4, 12, 3

# A config takes those of these that its class declares. The MoE settings differ from every
# default and from each other, so reading the wrong field, or none, gives a wrong result.
FIELDS = {
    **dict.fromkeys(["hidden_size", "d_model"], HIDDEN),
    **dict.fromkeys(["num_hidden_layers", "n_layers", "num_layers"], LAYERS),
    **dict.fromkeys(["num_experts", "num_local_experts"], EXPERTS),
    **dict.fromkeys(["n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "moe_top_k"], TOP_K),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_hidden_size"], 20),
    "moe_intermediate_size": 14,
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 3),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 22),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "share_expert_dim"], 22),
    **dict.fromkeys(["routed_scaling_factor", "moe_routed_scaling_factor", "route_scale"], 1.75),
    **dict.fromkeys(["router_scaling_factor", "moe_router_scaling_factor"], 1.75),
    **dict.fromkeys(["mlp_bias", "use_bias", "router_bias"], True),
    "n_group": 3,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "swiglu_limit": 1.25,
    "swiglu_alpha": 1.3,
    "moe_router_logit_softcapping": 2.0,
    "moe_norm_min": 0.6,
    "moe_normalize_expert_weights": 2.0,
    "first_k_dense_replace": 2,
    "num_dense_layers": 3,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [1],
    "interleave_moe_layer_step": 2,
    "moe_layer_start_index": 2,
    "moe_layer_interval": 2,
    "num_decoder_layers": LAYERS + 2,
    "num_sparse_encoder_layers": 2,
    "num_sparse_decoder_layers": 2,
    # The rest only makes the other parts of a model small.
    **dict.fromkeys(["vocab_size", "intermediate_size_mlp", "dense_intermediate_size"], 16),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "n_heads"], 2),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "o_lora_rank", "index_n_heads"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "n_groups", "o_groups"], 2),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    **dict.fromkeys(["depth", "encoder_layers"], 1),
    **dict.fromkeys(["encoder_attention_heads", "codebook_size", "num_code_groups"], 2),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_dim", "thinker_hidden_size"], HIDDEN),
    **dict.fromkeys(["out_hidden_size", "downsample_hidden_size", "output_dim"], HIDDEN),
    **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], HIDDEN),
    **dict.fromkeys(["projection_intermediate_size", "projector_hidden_size"], HIDDEN),
    **dict.fromkeys(["merged_hidden_size", "mlp_dim"], HIDDEN),
}


def tiny_fields(config_class, overrides):
    declared = {field.name: field.default for field in dataclasses.fields(config_class)}
    fields = {name: value for name, value in FIELDS.items() if name in declared}
    if "norm_topk_prob" in declared:
        fields["norm_topk_prob"] = not declared["norm_topk_prob"]
    fields |= overrides
    for name, nested_class in config_class.sub_configs.items():
        if nested_class is transformers.AutoConfig:
            given = overrides.get(name, {}).get("model_type")
            default = (
                transformers.AutoConfig.for_model(given) if given else getattr(config_class(), name)
            )
            nested_class = type(default)
        nested = {"model_type": nested_class.model_type} | overrides.get(name, {})
        fields[name] = tiny_fields(nested_class, nested)
    return fields


def build_model(class_name, overrides):
    model_class = getattr(transformers, class_name)
    fields = copy.deepcopy(tiny_fields(model_class.config_class, overrides))
    torch.manual_seed(0)
    config = model_class.config_class(**fields)
    return model_class._from_config(config, experts_implementation="eager").eval()


def find_blocks(model, stack):
    """Maps the number of each MoE layer to the modules whose results add up to its block's."""
    blocks = {}
    for name, module in model.named_modules():
        owner = name.rpartition(".")[0]
        in_stack = not stack or stack in name.split(".")
        has_experts = hasattr(module, "experts") or hasattr(module, "router")
        if has_experts and in_stack and "attention" not in name:
            beside = getattr(model.get_submodule(owner), "shared_mlp", None)
            blocks[int(re.search(r"\.(\d+)\.", name)[1])] = [module, *filter(None, [beside])]
    return blocks


@torch.no_grad()
def randomize(modules, dtype):
    """Fills the modules with values that `dtype` holds exactly, and that reach every clamp."""
    for module in modules:
        for name, tensor in module.state_dict().items():
            scale = 0.7 if "gate_up" in name else 0.25
            tensor.copy_((scale * torch.randn_like(tensor)).to(dtype))


@torch.no_grad()
def run_block(modules, x):
    results = [module(x[None].clone()) for module in modules]
    return sum(y[0] if isinstance(y, tuple) else y for y in results).reshape(x.shape)
