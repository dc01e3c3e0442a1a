"""Parsing, passes, importing, compiling, saving and loading."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import moe_mlir
import numpy as np
import pytest
from small_layer import LAYER, check, expect, find_addend, make_adder, make_inputs

MIXTRAL = json.dumps(
    {
        "model_type": "mixtral",
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
)


def test_printed_ir_parses_to_the_same():
    text = str(moe_mlir.parse(LAYER))
    assert "moe.expert_matmul" in text
    assert (
        str(moe_mlir.parse(text)) == str(pickle.loads(pickle.dumps(moe_mlir.parse(text)))) == text
    )


@pytest.mark.parametrize(
    "source, message",
    [
        (LAYER.replace("%rows, %w", "%none, %w"), "<input>:8:.*undeclared SSA value"),
        (LAYER.replace("4x24x16", "4x24x17"), "'moe.expert_matmul' op"),
        (b"\x7fELF\0\0", "neither UTF-8 text nor MLIR bytecode"),
        (b"\xff\xfe", "is not valid IR"),
    ],
    ids=["syntax", "verifier", "binary", "encoding"],
)
def test_diagnostics_are_raised_and_not_printed(source, message, capfd):
    with pytest.raises(moe_mlir.CompileError, match=message):
        moe_mlir.parse(source)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "pipeline, message",
    [
        ("moe-nothing", "moe-nothing"),
        ("moe-differentiate{colour=red}", "colour"),
        ("moe-partition{expert-parallel=two}", "expert-parallel=two"),
        ("moe-differentiate{wrt=x},moe-partition{expert-parallel=3}", "cannot run"),
    ],
)
def test_failed_passes_change_nothing(pipeline, message):
    module = moe_mlir.parse(LAYER)
    before = str(module)
    with pytest.raises(moe_mlir.CompileError, match=message):
        module.run_passes(pipeline)
    assert str(module) == before


def test_passes_give_a_training_step():
    module = moe_mlir.parse(LAYER)
    assert module.run_passes("canonicalize,moe-differentiate{wrt=x,w}") is module
    step = moe_mlir.compile(module)
    forward, backward = step.functions.values()
    assert (forward.follows, backward.follows) == (None, forward.name)

    x, ids, scales, w = inputs = make_inputs(5)
    known = dict(zip([each.name for each in forward.arguments], inputs, strict=True))
    known |= zip([each.name for each in forward.results], forward.run(inputs), strict=True)
    check(known["y"], inputs)
    ones = np.ones_like(expect(*inputs))
    dx, _ = backward(**{each.name: known.get(each.name, ones) for each in backward.arguments})
    np.testing.assert_array_equal(np.from_dlpack(dx), np.einsum("tk,tknh->th", scales, w[ids]))
    with pytest.raises(moe_mlir.ArgumentError, match="choose a function"):
        step(*inputs)
    with pytest.raises(KeyError, match=forward.name):
        step["layer"]


def test_an_unknown_gpu_is_named():
    with pytest.raises(moe_mlir.CompileError, match="unknown target 'cuda:sm_70'.*cuda:sm_80"):
        moe_mlir.compile(LAYER, "cuda:sm_70")


def test_generated_code_can_be_shown():
    module = moe_mlir.parse(make_adder(1))
    assert ".target sm_80" in module.emit("ptx", "cuda:sm_80")
    assert "define " in module.emit("llvm")
    with pytest.raises(moe_mlir.CompileError, match="the kinds are llvm, ptx, plan"):
        module.emit("sass")


def test_a_saved_module_loads_and_a_damaged_one_does_not(tmp_path):
    path, inputs = tmp_path / "layer.so", make_inputs(3)
    moe_mlir.compile(LAYER).save(path)
    loaded = moe_mlir.load(path)
    check(loaded(*inputs), inputs)
    check(pickle.loads(pickle.dumps(loaded))(*inputs), inputs)
    assert "moe.dispatch" in loaded.source
    assert loaded.grid == (1, 1, False)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(moe_mlir.InvalidModuleError, match="layer.so"):
        moe_mlir.load(path)


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        modules = pool.map(lambda n: moe_mlir.compile(make_adder(n), passes="cse"), range(100, 108))
        assert list(map(find_addend, modules)) == list(range(100, 108))


def test_a_layer_is_built_op_by_op():
    b = moe_mlir.Builder()
    x, ids = b.argument("x", "f32", (None, 16)), b.argument("ids", "i32", (None, 2))
    scales, w = b.argument("scales", "f32", (None, 2)), b.argument("w", "f32", (4, 24, 16))
    dispatch = f"moe.dispatch {x} by {ids} experts 4 : {x.type}, {ids.type}"
    with pytest.raises(moe_mlir.CompileError, match="has 3 results"):
        b.op(dispatch)
    rows, counts, slots = b.ops(dispatch)
    assert (counts.dtype, counts.shape) == ("i32", (4,))
    with pytest.raises(moe_mlir.CompileError, match="moe.expert_matmul"):
        b.op(f"moe.expert_matmul {slots}, {w} groups {counts} : {slots.type}, {w.type}")
    up = b.op(f"moe.expert_matmul {rows}, {w} groups {counts} : {rows.type}, {w.type}")
    up = b.op(f"linalg.map {{ arith.negf }} ins({up} : {up.type}) outs({up} : {up.type})")
    assert (up.shape, b.op("arith.constant 0 : index").type) == ((None, 24), "index")
    y = b.op(f"moe.combine {up} at {slots} weights {scales} : {up.type}, {ids.type}, {scales.type}")

    layer, inputs = moe_mlir.compile(b.finish(y=y))["layer"], make_inputs(6)
    assert (layer.arguments[3].name, layer.results[0].name) == ("w", "y")
    check(-np.from_dlpack(layer(*inputs)), inputs)


def test_a_layer_is_imported():
    text = str(moe_mlir.import_layer(MIXTRAL, dtype="bf16", router_logits=True))
    assert "tensor<?x16xbf16>" in text
    assert 'moe.name = "logits"' in text
    with pytest.raises(moe_mlir.CompileError, match="'float' is not an element type"):
        moe_mlir.import_layer(MIXTRAL, {"gate.weight": ("float", (4, 16))})
    with pytest.raises(moe_mlir.CompileError, match="abacus"):
        moe_mlir.import_layer(MIXTRAL.replace("mixtral", "abacus"))
