"""Compiled functions under PyTorch's own machinery, and on tensors that are awkward to read."""

import copy
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import moe_mlir
import pytest
import torch
import torch.nn.functional as F
from moe_mlir.torch import check_faults, compile, from_ir
from moe_mlir.torch import functional as moe
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_layers import (
    EXPERTS,
    HIDDEN,
    assert_close,
    assert_same_bits,
    make_layer,
    make_tensors,
    plain_swiglu,
    run_step,
    swiglu,
)

fused = compile(swiglu)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on CUDA")


class Layer(torch.nn.Module):
    def __init__(self, function=fused):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(make_layer(0)[1:])

    def forward(self, x):
        return self.function(x, *self.weights)


@pytest.mark.parametrize("tokens", [0, 1, 11])
def test_functional_ops_run_alone(tokens):
    tensors = make_layer(tokens)
    assert_close(run_step(swiglu, tensors), run_step(plain_swiglu, tensors))


def test_expert_matmul_takes_f64():
    def multiply(rows, weight, bias):
        return moe.expert_matmul(rows, weight, counts, bias)

    def multiply_plainly(rows, weight, bias):
        live = torch.cat(list(map(F.linear, rows[:5].split(counts.tolist()), weight, bias)))
        return F.pad(live, (0, 0, 0, 2))

    counts = torch.tensor([3, 0, 2])
    tensors = make_tensors((7, 4), (3, 5, 4), (3, 5), dtype=torch.float64)
    tensors[0].data[5:] = torch.nan
    expected = run_step(multiply_plainly, tensors)
    torch.testing.assert_close(run_step(multiply, tensors), expected, rtol=1e-14, atol=1e-14)
    counts[1] = 3
    with pytest.raises(moe_mlir.DataFaultError, match="count"):
        multiply(*tensors)


def test_ir_is_differentiable():
    tensors = make_layer(7)
    assert_same_bits(run_step(from_ir(fused.ir(*tensors)), tensors), run_step(fused, tensors))


def test_only_wanted_gradients_are_prepared():
    def count_saved(tensors):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            fused(*tensors)
        return sum(sizes)

    tensors = make_layer(7, grad=False)
    tensors[-1].requires_grad_()
    assert_close(run_step(fused, tensors), run_step(plain_swiglu, tensors))
    assert 0 < count_saved(tensors) < count_saved(make_layer(7)) / 4


def test_step_puts_off_the_weights_gradients():
    tensors = make_layer(7)
    step = fused.start(*tensors)
    early = step.backward(2 * (step.results[0] + 1))
    late = step.weight_gradients()
    assert (list(early), sorted(late)) == ([0], [1, 2, 3, 4])
    gradients = [gradient for _, gradient in sorted((early | late).items())]
    assert_same_bits([*step.results, *gradients], run_step(fused, tensors))


def test_higher_gradients_are_refused():
    x, *weights = make_layer(3)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(fused(x, *weights).sum(), x, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        fused(torch.autograd.forward_ad.make_dual(x, x.detach()), *weights)


@pytest.mark.parametrize("kind", ["fused", "functional", "from_ir"])
def test_torch_compile_needs_one_graph(kind):
    text = fused.ir(*make_layer(2))
    function = {"fused": fused, "functional": swiglu, "from_ir": lambda *t: from_ir(text)(*t)}[kind]

    def model(x, *weights):
        return function(x.sin(), *weights) + x

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(5, "default"), (9, "fail_on_recompile")]:
        tensors = make_layer(tokens)
        with torch.compiler.set_stance(stance):
            assert_same_bits(run_step(compiled, tensors), run_step(model, tensors))


def test_operators_pass_opcheck():
    tensors = make_layer(5)
    graph = torch.fx.experimental.proxy_tensor.make_fx(fused)(*tensors).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.moe_mlir.forward.default)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(node.target, (*node.args[:2], tensors), test_utils=checks)


LOAD_AND_RUN = """
import sys, torch, moe_mlir.torch
layer, x = torch.export.load(sys.argv[1]).module(), torch.load(sys.argv[2]).requires_grad_()
y = layer(x)
torch.save([y, *torch.autograd.grad((y + 1).square().sum(), x)], sys.argv[2])
"""


def test_exported_program_runs_in_another_process(tmp_path):
    layer, sizes = Layer(compile(swiglu)), {"x": {0: torch.export.Dim("tokens", min=0)}}
    example = (make_layer(5, grad=False)[0],)
    for strict in (False, True):
        program = torch.export.export(layer, example, dynamic_shapes=sizes, strict=strict)
        for x in (make_layer(tokens)[0] for tokens in (0, 1, 13)):
            assert_same_bits(run_step(program.module(), [x]), run_step(layer, [x]))
    paths = tmp_path / "layer.pt2", tmp_path / "tensors.pt"
    torch.export.save(program, paths[0])
    torch.save(x, paths[1])
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, *paths], check=True, timeout=300)
    assert_same_bits(torch.load(paths[1]), run_step(layer, [x]))


def test_autocast_multiplies_in_16_bits():
    tensors = [t.detach().requires_grad_() for t in make_layer(9, dtype=torch.bfloat16)]
    wide = [t.detach().float().requires_grad_() for t in tensors]
    results = run_step(torch.autocast("cpu", torch.bfloat16)(fused), wide)
    assert [result.dtype for result in results] == [torch.bfloat16] + [torch.float32] * 5
    for result, expected in zip(results, run_step(plain_swiglu, wide), strict=True):
        assert (result - expected).norm() < 0.02 * expected.norm()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(from_ir(fused.ir(*wide))(*tensors), from_ir(fused.ir(*wide))(*wide))


SAVE_FORWARD = partial(create_selective_checkpoint_contexts, [torch.ops.moe_mlir.forward.default])


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SAVE_FORWARD},
    ],
)
def test_checkpointing_changes_no_gradient(options):
    tensors = make_layer(7)
    (checkpoint(compile(swiglu), *tensors, **options) + 1).square().sum().backward()
    assert_same_bits([tensor.grad for tensor in tensors], run_step(fused, tensors)[1:])


def spread(tensor):
    return tensor.detach().repeat_interleave(2, -1)[..., ::2]


def shift(tensor, offset):
    """A copy that starts `offset` bytes into its memory."""
    memory = bytearray(offset) + tensor.detach().numpy().tobytes()
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=offset).view(tensor.shape)


@pytest.mark.parametrize(
    "move",
    [
        spread,
        lambda t: F.pad(t.detach(), (0, 3))[..., :-3],
        lambda t: torch._neg_view(-t.detach()),
        partial(shift, offset=4),
        partial(shift, offset=1),
    ],
)
@pytest.mark.parametrize("tokens", [1, 7])
def test_strides_and_alignment_change_no_bit(move, tokens):
    tensors = make_layer(tokens)
    moved = [move(tensor).requires_grad_() for tensor in tensors]
    assert_same_bits(run_step(fused, moved), run_step(fused, tensors))
    with torch.no_grad():
        assert_same_bits(fused(*moved), fused(*tensors))
    assert_same_bits(moved, tensors)


def test_sliced_ids_and_broadcast_gradients():
    x, *weights = make_layer(7)
    ids = torch.arange(21).view(7, 3) % EXPERTS
    assert_same_bits(*(moe.dispatch(x, i, EXPERTS) for i in (ids[:, :2], ids[:, :2].clone())))
    y = fused(x, *weights)
    dense = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    assert_same_bits(torch.autograd.grad(y.sum(), x), dense)


@pytest.mark.parametrize("kind", ["traced", "from_ir"])
def test_transposed_weights_are_read_in_place(kind):
    x, *weights = tensors = make_layer(7)
    layer = fused if kind == "traced" else from_ir(fused.ir(*tensors))
    turned = [x, *(w.detach().mT.contiguous().mT.requires_grad_() for w in weights)]
    assert_close(run_step(layer, turned), run_step(layer, tensors))
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(*turned)
    names = {event.name for event in profile.events()}
    assert "moe_mlir::forward" in names and not names & {"aten::clone", "aten::copy_"}


def test_changed_weights_are_seen():
    layer, x = Layer(), make_layer(7, grad=False)[0]

    def train():
        layer(x).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.01).step()

    for change in [
        train,
        lambda: layer.weights[3].data.mul_(2),
        lambda: layer.load_state_dict({k: -v for k, v in layer.state_dict().items()}),
        lambda: layer.half().float(),
    ]:
        before = torch.no_grad()(layer)(x)
        change()
        after = torch.no_grad()(layer)(x)
        assert not torch.equal(before, after)
        assert_close(after, plain_swiglu(x, *layer.weights))
    assert_same_bits(copy.deepcopy(layer)(x), layer(x))


def test_packed_weights_are_snapshots():
    x, *weights = make_layer(7, grad=False)
    frozen = fused.freeze(*(tensor.to("meta") for tensor in (x, *weights)))
    packed = [frozen.pack(i, weight) for i, weight in enumerate(weights, 1)]
    assert packed[-1].dtype == torch.uint8
    expected, address = plain_swiglu(x, *weights), packed[-1].data_ptr()
    weights[-1].mul_(2)
    assert_close(frozen(x, *copy.deepcopy(packed)), expected)
    for _ in range(2):
        assert frozen.pack(4, weights[-1], out=packed[-1]).data_ptr() == address
        frozen(x, *packed, out=(out := torch.empty_like(x)))
        assert_close(out, 2 * expected)
    assert out._version == 1
    graph = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    assert_same_bits(graph(x, *packed), out)


def test_bad_input_is_named():
    x, *weights = make_layer(3)
    ids = torch.tensor([[0, 1], [2, 2**32], [-1, 0]])
    with pytest.raises(moe_mlir.DataFaultError, match="expert id"):
        moe.dispatch(x, ids, EXPERTS)
    with pytest.raises(moe_mlir.DataFaultError, match="count"):
        moe.expert_matmul(x, weights[1], torch.tensor([2**32, 0, 0, 0, 0, 0]))
    with pytest.raises(moe_mlir.ArgumentError, match="rows"):
        moe.dispatch(x, ids[:2], EXPERTS)
    with pytest.raises(moe_mlir.CompileError, match="top_k"):
        moe.gate(x, HIDDEN + 1)
    with pytest.raises(TypeError, match="NoneType"):
        fused(x, None)
    with pytest.raises(ValueError, match="one device"):
        fused(x, weights[0].to("meta"), *weights[1:])
    with torch.no_grad(), pytest.raises(ValueError, match="one device"):
        fused(x, weights[0].to("meta"), *weights[1:])


def test_threads_share_a_function():
    layer, steps = compile(swiglu), [make_layer(tokens) for tokens in (3, 40, 1, 17) * 4]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(run_step, layer), steps))
    assert_same_bits(results, [run_step(fused, tensors) for tensors in steps])


def test_steps_and_functions_leave_nothing_behind(caplog):
    caplog.set_level("ERROR", "torch.__trace")  # pytest would keep its records.

    def with_loss(x, router):
        gate = moe.gate(F.linear(x, router), 2, returns=["z_loss"])
        return gate.weights, gate.z_loss

    (router,) = make_tensors((EXPERTS, HIDDEN))

    def cycle(functions, steps):
        for _ in range(functions):
            layer = compile(with_loss, dynamic=[0])
            for tokens in range(steps):
                x = torch.ones(tokens, HIDDEN, requires_grad=True)
                layer(x, router)[0].sum().backward()
                layer(x.detach(), router.detach())
        last = weakref.ref(x), weakref.ref(layer)
        del x, layer
        gc.collect()
        assert [reference() for reference in last] == [None, None]
        return threading.active_count(), len(os.listdir("/proc/self/fd")), len(gc.get_objects())

    *before, objects = cycle(2, 10)
    cycle(1, 1000)
    *after, later_objects = cycle(100, 1)
    assert before == after and later_objects - objects < 500


@needs_cuda
@pytest.mark.parametrize("target", ["cuda"])
def test_cuda_streams_and_devices(target):
    device = torch.device(target, torch.cuda.device_count() - 1)

    def on_own_stream(tensors):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            moved = [tensor.detach().to(device).requires_grad_() for tensor in tensors]
            return [result.cpu() for result in run_step(fused, moved)]

    steps = [make_layer(tokens) for tokens in (0, 1, 33, 5)]
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(on_own_stream, steps)), [run_step(fused, s) for s in steps])
    x, *weights = (tensor.detach().to(device) for tensor in steps[-1])
    assert fused(x, *weights).device == device
    misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert_same_bits(fused(misaligned, *weights), fused(x, *weights))
    with pytest.raises(ValueError, match="one device"):
        fused(x.cpu(), *weights)
    moe.dispatch(x, torch.full((len(x), 1), EXPERTS, device=device), EXPERTS)
    with pytest.raises(moe_mlir.DataFaultError):
        check_faults(device)


@needs_cuda
@pytest.mark.parametrize("target", ["cuda"])
def test_cuda_graph_outlasts_larger_calls(target):
    x, *weights = (tensor.to(target) for tensor in make_layer(4, grad=False))
    fused(x, *weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused(x, *weights)
    fused(make_layer(4096, grad=False)[0].to(target), *weights)
    x.neg_()
    graph.replay()
    assert_same_bits(y, fused(x, *weights))
