"""moe-import reads folders as users have them, and names the cause when it cannot."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 6,
    "mlp_only_layers": [0, 3],
    "hidden_size": 8,
    "moe_intermediate_size": 6,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
BLOCK = "model.layers.1.mlp."
UP = BLOCK + "experts.{}.up_proj.weight"


def block(prefix=BLOCK, dtype="float32"):
    shapes = {"gate.weight": (4, 8)}
    for expert in range(4):
        for name, shape in [("gate", (6, 8)), ("up", (6, 8)), ("down", (8, 6))]:
            shapes[f"experts.{expert}.{name}_proj.weight"] = shape
    return {prefix + name: np.zeros(shape, dtype) for name, shape in shapes.items()}


@pytest.fixture
def attempt(tool, tmp_path):
    """Imports a folder of CONFIG, changed by `fields`, and gives the IR or the error."""

    def run(*options, tensors=None, layer=1, status=1, **fields):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | fields))
        if tensors is not None:
            save_file(tensors, tmp_path / "model.safetensors")
        process = tool("moe-import", tmp_path, "--layer", layer, *options, status=status)
        return process.stderr if status else process.stdout

    return run


DEEPSEEK = {"model_type": "deepseek_v3", "first_k_dense_replace": 0}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "llama"}, "model type 'llama' is not a known MoE family"),
        ({"model_type": None}, "'model_type' is missing"),
        ({"layer": 3}, "layer 3 is dense; the MoE layers are 1-2, 4-5"),
        ({"layer": 6}, "there is no layer 6 among the 6, which count from 0"),
        ({"layer": -1}, "there is no layer -1"),
        ({"layer": "one"}, "--layer needs a number, not 'one'"),
        ({"num_experts": 0}, "layer 1 is dense; the model has no MoE layers"),
        ({"model_type": "deepseek_v4"}, "layer 1 routes by token id, which is not supported"),
        ({"hidden_act": "xielu"}, "'hidden_act' is \"xielu\", but must be one of silu, "),
        ({"hidden_size": None}, "'hidden_size' is null, but the layer needs a value"),
        ({"hidden_size": "8"}, "'hidden_size' is \"8\", but must be a whole number from 1 to"),
        ({"hidden_size": 8.5}, "'hidden_size' is 8.5, but must be a whole number"),
        ({"num_hidden_layers": 10**12}, "but must be a whole number from 1 to 1048576"),
        ({"num_experts": 70000}, "70000 experts are over the limit of 65536"),
        ({"num_experts_per_tok": 5}, "each token chooses 5 experts, but there are 4"),
        ({"norm_topk_prob": "no"}, "'norm_topk_prob' is \"no\", but must be true or false"),
        ({"mlp_only_layers": {}}, "but must be a list of layer numbers"),
        ({"model_type": "mellum", "mlp_layer_types": ["sparse"]}, "must be a list of 6 layers"),
        ({"model_type": "dots1"}, "'n_routed_experts' is missing"),
        ({"model_type": "axk2", "n_group": 2}, "'n_group' is not supported"),
        ({**DEEPSEEK, "routed_scaling_factor": float("nan")}, 'is "NaN", but must be a number'),
        ({**DEEPSEEK, "routed_scaling_factor": float("inf")}, "describes an impossible layer"),
        ({**DEEPSEEK, "n_group": 7}, "describes an impossible layer"),
        ({**DEEPSEEK, "n_shared_experts": 2**20}, "wide, over the limit of 1048576"),
        ({"dtype": "float64"}, "one of float32, bfloat16, float16; choose with --dtype"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised (fp8), which is not"),
    ],
)
def test_bad_config(attempt, fields, message):
    assert message in attempt(**fields)


def test_unknown_stack(attempt):
    assert "has no stack 'decoder'; leave out --stack" in attempt("--stack", "decoder")
    error = attempt("--stack", "middle", model_type="switch_transformers")
    assert "has no stack 'middle'; it has encoder and decoder" in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({BLOCK + "gate.weight": None}, f"has no tensor '{BLOCK}gate.weight'"),
        ({UP.format(0): None}, f"has no tensor '{UP.format(0)}'"),
        ({UP.format(2): None}, f"has no tensor '{UP.format(2)}'"),
        ({UP.format(3): None}, f"'{UP}' has shape [3, 6, 8], but config.json implies [4, 6, 8]"),
        ({UP.format(1): np.zeros((8, 6), "f4")}, f"cannot stack tensor '{UP.format(1)}'"),
        ({BLOCK + "gate.weight": np.zeros((8, 4), "f4")}, "has shape [8, 4], but config.json"),
        (block(dtype="int8"), "is I8; quantised checkpoints are not supported yet"),
        (block(dtype="float64"), "is F64; choose a narrower type with --dtype"),
        (block("draft." + BLOCK), "could be layer 1; choose one with --prefix"),
    ],
)
def test_bad_tensors(attempt, changes, message):
    tensors = {name: value for name, value in (block() | changes).items() if value is not None}
    assert message in attempt(tensors=tensors)


def test_quantised_config_imports_only_without_weights(attempt):
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    assert "xbf16>" in attempt("--dtype", "bf16", status=0, quantization_config=settings)
    error = attempt("--dtype", "bf16", tensors=block(), quantization_config=settings)
    assert "quantised (compressed-tensors, pack-quantized)" in error


def test_weights_in_another_format(attempt, tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert "'pytorch_model.bin' is in another format" in attempt()


def test_what_is_not_a_checkpoint_folder(tool, tmp_path):
    assert "is not a folder" in tool("moe-import", "Qwen/Qwen3", "--layer", 0, status=1).stderr
    error = tool("moe-import", tmp_path, "--layer", 0, status=1).stderr
    assert "config.json': No such file" in error
    assert "usage: moe-import DIR --layer N" in tool("moe-import", tmp_path, status=1).stderr


def test_failure_keeps_the_old_output(attempt, tmp_path):
    output = tmp_path / "layer.mlir"
    attempt("-o", output, status=0)
    before = output.read_text()
    attempt("-o", output, layer=3)
    assert output.read_text() == before == attempt(status=0)
    assert "cannot write" in attempt("-o", tmp_path / "absent" / "layer.mlir")


@pytest.mark.parametrize("prefix", ["", "mlp.", "a.b.layers.1.mlp.", 'é "%x, -> (\n.1.mlp.'])
def test_any_prefix(attempt, tool, tmp_path, prefix):
    tensors = block(prefix) | block("model.layers.2.mlp.") | block("mtp.layers.1.mlp.")
    attempt("-o", tmp_path / "layer.mlir", tensors=tensors, status=0)
    reparsed = tool("moe-opt", tmp_path / "layer.mlir").stdout
    name = re.findall(r'moe.name = "(.*?)"', reparsed)[1].encode()
    name = re.sub(rb"\\(..)", lambda match: bytes.fromhex(match[1].decode()), name)
    assert name.decode() == prefix + "gate.weight"


def test_layers_differ_only_in_names(attempt):
    assert attempt(layer=1, status=0).replace("layers.1.", "layers.4.") == attempt(
        layer=4, status=0
    )


def test_types_are_the_stored_ones(attempt):
    tensors = block(dtype="bfloat16") | {BLOCK + "gate.weight": np.zeros((4, 8), "f4")}
    for options, dtype in [([], "bf16"), (["--dtype", "f16"], "f16")]:
        layer = attempt(*options, tensors=tensors, status=0, dtype="float32")
        assert f"%x: tensor<?x8x{dtype}>" in layer
        assert f"%w_up: tensor<4x6x8x{dtype}>" in layer
        assert "%w_router: tensor<4x8xf32>" in layer


def test_null_turns_a_feature_off(attempt):
    nulls = ["n_shared_experts", "n_group", "norm_topk_prob", "routed_scaling_factor"]
    layer = attempt(status=0, **DEEPSEEK, **dict.fromkeys(nulls), quantization_config=None)
    assert not re.search("shared|keep|renormalize|scale", layer)


@pytest.mark.parametrize("limit", [float("inf"), {"__float__": "Infinity"}])
def test_infinite_limit_is_no_clamp(attempt, limit):
    assert "minimumf" in attempt(status=0, model_type="hy_v4", swiglu_limit=3)
    assert "minimumf" not in attempt(status=0, model_type="hy_v4", swiglu_limit=limit)


def test_unknown_wrapper_of_a_known_model(attempt):
    nested = attempt(status=0, model_type="llava", hidden_size=3, text_config=CONFIG)
    assert nested == attempt(status=0)


def test_hub_cache_folder_with_a_config_saved_on_windows(attempt, tool, tmp_path):
    expected = attempt(tensors=block(), status=0)
    text = json.dumps(CONFIG | {"time_step_limit": [0, float("inf")]}, indent=2)
    (tmp_path / "blob").write_text(text, encoding="utf-8-sig", newline="\r\n")
    snapshot = tmp_path / "mes modèles"
    snapshot.mkdir()
    (snapshot / "config.json").symlink_to("../blob")
    (snapshot / "model.safetensors").symlink_to("../model.safetensors")
    assert tool("moe-import", snapshot, "--layer", 1).stdout == expected
