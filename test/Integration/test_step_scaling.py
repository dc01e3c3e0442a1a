"""A training step has 64-bit offsets, and one module serves every batch with the same launches."""

from dataclasses import replace

import c_api
import numpy as np
import oracle
import pytest
from differences import assert_gradients
from harness import REAL_GPU, assert_same_bits, compile_ir
from ir_builder import DTYPES, Function
from layers import Layer
from test_gradients import draw

LAYER = Layer(hidden=64, width=64, dtype="bf16", renormalize="sum", shared_width=16)


def run_step(module, tensors, place=c_api.Module.upload):
    """Gives the gradients. `place` puts each function's arguments on the device."""
    saved = module["layer_forward"].run(place(module, tensors))
    return module["layer_backward"].run(place(module, tensors | saved))


def place_far_apart(module, arrays):
    """Puts the rows of x and of y's gradient 2^31 + 64 elements apart."""
    buffers, stride = module.upload(arrays), 2**31 + 64
    for name in ("x", "grad.y"):
        array = arrays[name]
        memory = module.allocate([stride + array.shape[1]], array.dtype)
        buffers[name] = c_api.Buffer(memory.address, array.shape, array.dtype, stride)
        for i, row in enumerate(array):
            module.write(buffers[name][i], row)
    return buffers


def run_far_apart_and_dense(module, tensors):
    return run_step(module, tensors, place_far_apart), run_step(module, tensors)


@pytest.mark.parametrize("target", ["cpu", "cuda", "cuda:sm_90a"])
def test_rows_may_be_2_to_the_31_elements_apart(moe_run):
    module, tensors = compile_ir(moe_run, LAYER.ir, "step.so", "--grad"), draw(LAYER, 2)
    emulate = ("--arch", "sm_90a") if moe_run.target == "cuda:sm_90a" and not REAL_GPU else None
    strided, dense = c_api.isolate(module, run_far_apart_and_dense, tensors, emulate=emulate)
    assert_same_bits(strided, dense)
    assert_gradients(lambda point: oracle.evaluate(LAYER, point), tensors, strided)


def get_last_two_gradients(module, tensors):
    backward = module["layer_backward"]
    call, results = backward.prepare(module.upload(tensors), fill=None)
    backward.complete(call)
    return [module.read(results["grad.w"][expert])[0] for expert in (-2, -1)]


# The emulator would take too long to write every expert's gradient.
@pytest.mark.parametrize("target", ["cpu", "cuda"] if REAL_GPU else ["cpu"])
def test_a_weights_gradient_passes_2_to_the_31_elements(moe_run):
    experts, size, f = 2**13 + 2, 512, Function()
    rows = f.argument("rows", (None, size), "bf16")
    w = f.argument("w", (experts, size, size), "bf16")
    y = f.expert_matmul(rows, w, f.argument("counts", [experts], "i32"))
    module = compile_ir(moe_run, f.finish(y=y), "step.so", "--grad=w")
    rows, dy = np.random.default_rng(0).standard_normal((2, 7, size)).astype(DTYPES["bf16"])
    tensors = {"rows": rows, "grad.y": dy, "counts": np.int32([0] * (experts - 1) + [7])}
    empty, last = c_api.isolate(module, get_last_two_gradients, tensors)
    assert not empty.any()
    oracle.assert_close(last, dy.astype(float).T @ rows.astype(float))


def run_each_prefix(module, tensors):
    prefixes = ({name: tensors[name][:t] for name in ("x", "grad.y")} for t in range(1, 301))
    return [run_step(module, tensors | prefix)["grad.x"] for prefix in prefixes]


@pytest.mark.parametrize("target", ["cpu"])
def test_one_module_serves_1_to_300_tokens(moe_run):
    layer = Layer(16, 8, 3, 2)
    module, tensors = compile_ir(moe_run, layer.ir, "step.so", "--grad"), draw(layer, 300)
    runs = c_api.isolate(module, run_each_prefix, tensors)
    assert_gradients(lambda point: oracle.evaluate(layer, point), tensors, {"grad.x": runs[-1]})
    for tokens, gradient in enumerate(runs, 1):
        oracle.assert_close(gradient, runs[-1][:tokens])


def enqueue_backward_between_marks(module, tensors):
    """Allocations of one byte mark the call in the trace."""
    saved = module["layer_forward"].run(module.upload(tensors))
    backward = module["layer_backward"]
    call, _ = backward.prepare(module.upload(tensors | saved))
    module.allocate([1], np.uint8)
    backward.enqueue(call)
    module.allocate([1], np.uint8)


@pytest.mark.parametrize("target", ["cuda"])
def test_launches_do_not_grow_with_the_experts_and_nothing_waits(moe_run, tmp_path):
    calls, trace = [], tmp_path / "trace"
    for experts in (8, 256):
        layer = replace(LAYER, hidden=24, width=8, experts=experts, shared_width=0)
        module = compile_ir(moe_run, layer.ir, "step.so", "--grad")
        scenario = enqueue_backward_between_marks
        c_api.isolate(module, scenario, draw(layer, 100), emulate=("--trace", trace))
        call = trace.read_text().split("alloc 1\n")[-2]
        calls.append([line.split()[0] for line in call.splitlines()])
    assert calls[0] == calls[1] and set(calls[0]) == {"launch"}


def test_losses_of_a_batch_that_is_known_to_be_empty(moe_run):
    ir = """
    func.func @f(%logits: tensor<0x4xf32>) -> (tensor<f32>, tensor<f32>, tensor<f32>) {
      %r:5 = moe.gate %logits top_k 2 returns(first_choice_loss, all_choices_loss, z_loss)
          : tensor<0x4xf32>
      return %r#2, %r#3, %r#4 : tensor<f32>, tensor<f32>, tensor<f32>
    }"""
    results = moe_run(ir, {}, "--random", "--grad", "--check")
    assert [results[f"result{number}"] for number in range(3)] == [0, 0, 0]
    assert results["grad.arg0"].shape == (0, 4)
