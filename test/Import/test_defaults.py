"""The defaults and aliases in moe-import's table are those of transformers' config classes."""

import copy
import json

import pytest
from transformers import CONFIG_MAPPING

# Fields that these classes leave as None, or too small for a layer.
REQUIRED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "deepseek_ocr2": {"text_config": {"num_experts_per_tok": 6}},
    "dots1": {"num_experts_per_tok": 6, "n_routed_experts": 16},
    "hunyuan_v1_moe": {"num_experts": 64},
    "qwen3_omni_moe": {"talker_config": {"text_config": {"shared_expert_intermediate_size": 64}}},
}


@pytest.fixture(scope="module")
def model_types(tool):
    """Each model type, without those nested in another, and moe-import's options for it."""
    lines = [line.split() for line in tool("moe-import", "--list").stdout.splitlines()]
    return [line for line in lines if line[0] != "kimi_k2" and not line[0].endswith("_text")]


@pytest.fixture
def assert_read_alike(tool, tmp_path):
    """Imports a few fields, then the whole config that transformers makes of them."""

    def check(model_type, fields, *options, status=0):
        brief = REQUIRED.get(model_type, {}) | fields
        whole = CONFIG_MAPPING[model_type](**copy.deepcopy(brief)).to_dict()
        outputs = []
        for config in (brief, whole):
            (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
            process = tool("moe-import", tmp_path, *options, status=status)
            outputs.append(process.stdout + process.stderr)
        assert outputs[0] == outputs[1], (model_type, fields)

    return check


def moe_layer(model_type):
    return ["--layer", 1 if model_type == "nemotron_h" else 5]


def test_missing_fields_have_the_defaults_of_the_class(model_types, assert_read_alike):
    for model_type, *options in model_types:
        assert_read_alike(model_type, {}, *moe_layer(model_type), *options)
        # This error counts the layers, and lists those that are MoE.
        assert_read_alike(model_type, {}, "--layer", -1, *options, status=1)


def test_an_alias_sets_its_field(model_types, assert_read_alike):
    checked = 0
    for model_type, *options in model_types:
        # Values that are no class's default.
        values = {"norm": False, "per_tok": 3, "topk": 3, "group": 2, "expert": 24, "_size": 40}
        fields = {}
        for alias, name in CONFIG_MAPPING[model_type].attribute_map.items():
            matches = [value for word, value in values.items() if word in f"{alias} {name}"]
            if matches and "attention" not in alias:
                fields[alias] = matches[0]
        if fields:
            assert_read_alike(model_type, fields, *moe_layer(model_type), *options)
            checked += len(fields)
    assert checked > 30
