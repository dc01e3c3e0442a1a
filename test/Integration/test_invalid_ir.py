"""Wrong IR and wrong calls end in an error, and unusual uses of valid IR do not."""

import itertools
import re
import subprocess

import pytest
from conftest import BIN
from harness import cases
from layers import Layer

LAYER = Layer(hidden=24, width=40, experts=5, k=2, routing="logits")
CALLER_ROUTED = Layer(routing="ids")


@cases(
    "ir, message",
    {
        "k_of_0": (LAYER.ir.replace("top_k 2", "top_k 0"), "'top_k' from 1 to 5, but got 0"),
        "k_above_experts": (Layer(k=6).ir, "'top_k' from 1 to 5, but got 6"),
        "no_experts": (Layer(experts=0, routing="ids").ir, "'experts' from 1 to 65536, but got 0"),
        "mismatched_hidden": (
            LAYER.ir.replace("5x40x24x", "5x40x25x"),
            "'rows' has 24 and 'weights' has 25",
        ),
        "unranked": (LAYER.ir.replace("?x5xf32", "*xf32"), "error: "),
        "float_ids": (Layer(routing="ids", ids_dtype="f32").ir, "2-D tensor of i32 or i64"),
        "missing_attribute": (LAYER.ir.replace("experts 5", ""), "expected 'experts'"),
        "missing_attribute_in_generic_form": (
            """func.func @f(%z: tensor<?x5xf32>) {
              %0:2 = "moe.gate"(%z) <{operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>}>
                  : (tensor<?x5xf32>) -> (tensor<?x2xi32>, tensor<?x2xf32>)
              return
            }""",
            "top_k",
        ),
        "size_past_2_to_the_63": (Layer(2**31, 2**31, 8).ir, "error: "),
    },
)
def test_invalid_ir_is_diagnosed_at_its_line(moe_run, ir, message):
    errors = moe_run.command(ir, "--random", "--tokens", 3, status=1).stderr
    assert re.search(r"layer\.mlir:\d+:\d+: error: ", errors)
    assert message in errors


@pytest.mark.parametrize("name", ["ids", "weights"])
def test_dynamic_sizes_that_disagree_are_refused(moe_run, name):
    tensors = CALLER_ROUTED.random(7)
    inputs = moe_run.save("inputs", tensors | {name: tensors[name][:6]})
    errors = moe_run.command(CALLER_ROUTED.ir, "--inputs", inputs, status=1).stderr
    assert f"6 rows of argument '{name}'" in errors and "7 rows" in errors


def test_each_pass_runs_alone_and_twice(tool, target, tmp_path):
    source = tmp_path / "layer.mlir"
    source.write_text(Layer(dtype="bf16", capacity=3, shared_width=8, residual=True).ir)
    passes = set(re.findall(r"^ +(--[a-z-]*moe-[a-z-]+)", tool("moe-opt", "--help").stdout, re.M))
    assert {"--convert-moe-to-linalg", "--moe-fuse", "--moe-lower", "--moe-generate"} <= passes
    for name, times in itertools.product(sorted(passes), (1, 2)):
        if name in ("--moe-lower", "--moe-generate", "--moe-expand-math"):
            name += f"=target={target}"
        command = [BIN / "moe-opt", source, *[name] * times]
        process = subprocess.run(command, capture_output=True, text=True, timeout=600)
        # A pass from the middle of the pipeline may decline ops that earlier ones would remove.
        reason = "no kernel is generated" if name == "--moe-form-row-stages" else "needs --moe-"
        if (name, times) == ("--moe-differentiate", 2):
            reason = "is already part of a training step"
        if (name, times) == ("--moe-partition", 2):
            reason = "is already partitioned"
        declines = process.returncode == 1 and reason in process.stderr
        assert process.returncode == 0 or declines, f"{command}\n{process.stderr[:500]}"


EXCHANGES = """
func.func @layer(%a: tensor<?x8xf32>, %b: tensor<?x8xf32>, %counts: tensor<4xi32>) {
  %0:2 = moe.all_to_all %a, %counts ranks RANKS : tensor<?x8xf32>, tensor<4xi32>
  %1:2 = moe.all_to_all %b, %counts ranks RANKS : tensor<?x8xf32>, tensor<4xi32>
  %2:2 = moe.all_to_all %a, %counts ranks RANKS : tensor<?x8xf32>, tensor<4xi32>
  return
}"""


def test_unused_exchanges_are_not_merged_dropped_or_reordered(tool, tmp_path):
    source = tmp_path / "exchanges.mlir"
    source.write_text(EXCHANGES.replace("RANKS", "2"))
    cleaned = tool("moe-opt", source, "--cse", "--canonicalize", "--cse").stdout
    assert re.findall(r"all_to_all (%\w+)", cleaned) == ["%arg0", "%arg1", "%arg0"]
