"""Models saved by transformers go through moe-import and moe-run, and must match its blocks."""

import functools
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
from grids import Grid
from model_cases import CASES, Case
from safetensors.torch import load_file, save_file

TOKENS = 19
# Relative to the largest result. A 16-bit layer rounds up to four times on the way, and is
# compared with an f32 block that has the same weights, and so the same routes.
TOLERANCES = {"float32": 1e-5, "bfloat16": 4 * 2**-8, "float16": 4 * 2**-11}


@dataclass
class Saved:
    case: Case
    folder: Path
    moe_layers: list
    x: np.ndarray
    y: np.ndarray

    def options(self, layer=None):
        stack = ["--stack", self.case.stack] if self.case.stack else []
        return ["--layer", self.case.layer if layer is None else layer, *stack]

    def check(self, tool, moe_run, folder, *options, dtype=None, grid=()):
        dtype = dtype or self.case.dtype
        layer = tool("moe-import", folder, *self.options(), *options).stdout
        y = moe_run(layer, {"x": self.x.astype(dtype)}, *grid, weights=folder)["y"]
        assert y.dtype == dtype
        tolerance = TOLERANCES[dtype] * np.abs(self.y).max()
        np.testing.assert_allclose(y.astype(np.float32), self.y, rtol=0, atol=tolerance)


def save(case, folder):
    dtype = getattr(torch, case.dtype)
    model = tiny_models.build_model(case.model_class, case.config)
    blocks = tiny_models.find_blocks(model, case.stack)
    tiny_models.randomize(blocks[case.layer], dtype)
    x = torch.randn(TOKENS, tiny_models.HIDDEN).to(dtype).float()
    y = tiny_models.run_block(blocks[case.layer], x)
    model.to(dtype).save_pretrained(
        folder,
        max_shard_size="10KB" if case.sharded else "1GB",
        save_original_format=not case.in_memory,
    )
    assert (folder / "model.safetensors.index.json").exists() == case.sharded
    return Saved(case, folder, sorted(blocks), x.numpy(), y.numpy())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saves each case once, when it is first asked for."""
    return functools.cache(lambda name: save(CASES[name], tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, "cpu") for name in CASES] + [(name, "cuda") for name in CASES if CASES[name].on_cuda],
)
def test_block_matches_transformers(name, saved, tool, moe_run):
    saved(name).check(tool, moe_run, saved(name).folder)


@pytest.mark.parametrize(
    ("name", "target", "grid"),
    [
        ("dbrx", "cpu", Grid(2, 2)),
        ("gpt_oss-bf16", "cpu", Grid(1, 2)),
        ("llama4", "cpu", Grid(3, fixed=TOKENS)),
    ],
    ids=str,
)
def test_block_on_many_ranks_matches_transformers(name, grid, saved, tool, launcher):
    saved(name).check(tool, launcher.on(grid.ranks), saved(name).folder, grid=grid.options)


def test_every_model_type_has_a_case(tool):
    # These share a row with the model that wraps them, or with a newer name.
    same_as = {"kimi_k2": "deepseek_v3", "step3p5": "step3p7"}
    tested = {(name.split("-")[0], case.stack) for name, case in CASES.items()}
    for line in tool("moe-import", "--list").stdout.splitlines():
        model_type, _, stack = line.partition(" --stack ")
        assert (
            same_as.get(model_type, re.sub("_(text|thinker|talker_text)$", "", model_type)),
            stack,
        ) in tested


@pytest.mark.parametrize("name", CASES)
def test_moe_layers_are_those_of_transformers(name, saved, tool):
    model = saved(name)
    error = tool("moe-import", model.folder, *model.options(99), status=1).stderr
    runs = re.findall(r"(\d+)-?(\d*)", error.partition("the MoE layers are")[2])
    listed = [layer for first, last in runs for layer in range(int(first), int(last or first) + 1)]
    routed_by_token_id = [0, 1, 2] if name == "deepseek_v4" else []
    assert routed_by_token_id + listed == model.moe_layers


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name].in_memory])
def test_config_alone_gives_the_same_layer(name, saved, tool, tmp_path):
    model = saved(name)
    shutil.copy(model.folder / "config.json", tmp_path)
    # A row serves models that differ in what comes before the layer's number.
    assumed, found = (
        re.sub(
            r'"[a-z_.]*\b(layers|blocks)\.',
            '"',
            tool("moe-import", folder, *model.options()).stdout,
        )
        for folder in (tmp_path, model.folder)
    )
    assert assumed == found


@pytest.mark.parametrize("target", ["cpu"])
def test_needs_only_the_shards_of_its_layer(saved, tool, moe_run, tmp_path):
    model = saved("mixtral")
    folder = Path(shutil.copytree(model.folder, tmp_path / "model"))
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shard_of.items() if "3.block_sparse_moe" in name}
    others = set(shard_of.values()) - needed
    assert others and len(needed) > 1
    for shard in others:
        (folder / shard).unlink()
    model.check(tool, moe_run, folder)
    assert "cannot open the shard" in tool("moe-import", folder, "--layer", 0, status=1).stderr


@pytest.mark.parametrize("target", ["cpu"])
def test_dtype_converts_the_weights(saved, tool, moe_run):
    model = saved("deepseek_v3-bf16")
    model.check(tool, moe_run, model.folder, "--dtype", "f32", dtype="float32")


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [14, tiny_models.HIDDEN // 2, tiny_models.HIDDEN])
def test_qwen3_vl_in_either_orientation(width, transposed, tool, moe_run, tmp_path):
    """The last two widths each make one of the matrices square."""
    config = {"text_config": {"moe_intermediate_size": width}}
    model = save(Case("Qwen3VLMoeForConditionalGeneration", config, in_memory=True), tmp_path / "m")
    path = model.folder / "model.safetensors"
    tensors = {
        name: (tensor.mT if transposed and ".experts." in name else tensor).contiguous().clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path)
    model.check(tool, moe_run, model.folder)
