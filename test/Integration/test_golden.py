"""Each recorded block of transformers goes through moe-import and moe-run, and must match."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

GOLDEN = Path(__file__).parent / "golden"
CONFIGS = json.loads((GOLDEN / "configs.json").read_text())
MOE_LAYER = 5  # By their defaults, every family has experts there.


def import_case(tool, case, folder):
    (folder / "config.json").write_text(json.dumps(CONFIGS[case]))
    (folder / "model.safetensors").symlink_to(GOLDEN / f"{case}.safetensors")
    return tool("moe-import", folder, "--layer", MOE_LAYER, "--prefix", "state").stdout


def load_case(case):
    """Gives the recorded tensors, with the batch and the sequence as one axis of tokens."""
    tensors = load_file(GOLDEN / f"{case}.safetensors")
    for name in ("input", "expected.output", "grad_output", "expected.grad.input"):
        tensors[name] = tensors[name].reshape(-1, tensors[name].shape[-1])
    return tensors


def assert_matches(actual, expected):
    tolerance = 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def returning_routes(layer):
    """Edits imported IR so that it returns the gate's results instead of y."""
    top_k = re.search(r"top_k (\d+)", layer)[1]
    ids, weights = f"tensor<?x{top_k}xi32>", f"tensor<?x{top_k}xf32>"
    results = f'-> ({ids} {{moe.name = "ids"}}, {weights} {{moe.name = "weights"}})'
    layer = re.sub(r'-> \(.* \{moe.name = "y"\}\)', results, layer)
    return re.sub(r"return %y.*", f"return %ids, %weights : {ids}, {weights}", layer)


def test_every_file_has_a_config():
    assert {path.stem for path in GOLDEN.glob("*.safetensors")} == set(CONFIGS)


@pytest.mark.parametrize("options", [[], ["--in-place"]], ids=["packed", "in_place"])
@pytest.mark.parametrize("case", CONFIGS)
def test_output(case, options, tool, moe_run, tmp_path):
    tensors = load_case(case)
    layer = import_case(tool, case, tmp_path)
    results = moe_run(layer, {"x": tensors["input"]}, *options, weights=tmp_path)
    assert_matches(results["y"], tensors["expected.output"])


@pytest.mark.parametrize("case", CONFIGS)
def test_gradients(case, tool, moe_run, tmp_path):
    tensors = load_case(case)
    inputs = {"x": tensors["input"], "grad.y": tensors["grad_output"]}
    results = moe_run(import_case(tool, case, tmp_path), inputs, "--grad", weights=tmp_path)
    assert_matches(results.pop("y"), tensors["expected.output"])
    assert_matches(results.pop("grad.x"), tensors.pop("expected.grad.input"))
    for name, expected in tensors.items():
        if name.startswith("expected.grad."):
            assert_matches(results.pop(name.replace("expected.grad", "grad.state")), expected)
    assert all("correction_bias" in name and not rest.any() for name, rest in results.items())


@pytest.mark.parametrize("case", CONFIGS)
def test_routes(case, tool, moe_run, tmp_path):
    tensors = load_case(case)
    layer = returning_routes(import_case(tool, case, tmp_path))
    results = moe_run(layer, {"x": tensors["input"]}, weights=tmp_path)
    order = np.argsort(results["ids"], axis=1)
    ids, weights = (np.take_along_axis(results[name], order, 1) for name in ("ids", "weights"))
    np.testing.assert_array_equal(ids, tensors["expected.expert_ids"])
    assert_matches(weights, tensors["expected.expert_weights"])
