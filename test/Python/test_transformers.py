"""moe_mlir.transformers gives what transformers gives, whatever is done to a model."""

import copy
import gc
import importlib
import json
import pickle
import weakref
from contextlib import nullcontext
from pathlib import Path

import moe_mlir
import pytest
import torch
import transformers
from moe_mlir.transformers import NotCompiledWarning, Outcome, accelerate, report
from safetensors.torch import load_file
from torch import nn
from transformers_models import CASES, build, find_moe_types, make_inputs, run_step
from transformers_sweep import (
    BROKEN,
    DOCUMENT,
    TOLERANCE,
    CompiledCalls,
    check,
    largest_error,
    model_type,
    sweep,
)

pytestmark = pytest.mark.filterwarnings("error::moe_mlir.transformers.NotCompiledWarning")

GOLDEN = Path(__file__).parents[1] / "Integration" / "golden"
GOLDEN_CONFIGS = json.loads((GOLDEN / "configs.json").read_text())
BLOCK_CLASSES = {
    "deepseek_v2": "DeepseekV2Moe",
    "deepseek_v3": "DeepseekV3MoE",
    "gpt_oss": "GptOssMLP",
    "granitemoe": "GraniteMoeMoE",
    "llama4": "Llama4TextMoe",
    "mixtral": "MixtralSparseMoeBlock",
    "olmoe": "OlmoeSparseMoeBlock",
    "qwen2_moe": "Qwen2MoeSparseMoeBlock",
    "qwen3_moe": "Qwen3MoeSparseMoeBlock",
    "switch_transformers": "SwitchTransformersSparseMLP",
}
# Between them, every way in which a block holds its weights or gives its results.
FORMS = [
    "mixtral",
    "gpt_oss",  # Interleaved, transposed, biased, and returns its weights.
    "llama4",  # Returns rows and logits.
    "switch_transformers",  # Keeps its experts apart.
    "nemotron_h",  # No gate.
]
# These differ in what is compiled, which a forward pass shows.
EXTENTS = {
    "granitemoeshared": {"block"},  # The shared expert is beside the block.
    "ernie4_5_moe": {"block"},  # The selection bias is a frozen parameter.
    "deepseek_v4": {"block", "experts"},  # Its first layers route by token id.
    "jetmoe": {"block", "nothing"},  # Its attention has experts too.
}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * expected.abs().max().item()
    )


def first(result):
    return result[0] if isinstance(result, tuple) else result


def find_block(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


def tokens(count=9, dtype=torch.float32):
    return torch.randn(1, count, 32, generator=torch.Generator().manual_seed(count)).to(dtype)


def pair(name="mixtral", way="accelerate", **fields):
    """A model as transformers runs it, and a compiled copy."""
    model = build(name, **fields)
    ours = copy.deepcopy(model)
    if way == "hook":
        ours.set_experts_implementation("moe_mlir")
        return model, ours
    return model, accelerate(ours)


def count_calls(function, *args):
    with CompiledCalls() as calls:
        function(*args)
    return calls.count


@pytest.fixture(params=["hook", "accelerate"])
def way(request):
    return request.param


@pytest.mark.parametrize("name", FORMS)
def test_logits_and_gradients(name):
    result = sweep(name)
    check(result)
    assert {outcome.compiled for outcome in result.outcomes} == {"block"}
    assert bool(result.hook.calls) == (name not in ("llama4", "switch_transformers"))


@pytest.mark.parametrize("name", EXTENTS)
@torch.no_grad()
def test_what_is_compiled(name):
    with nullcontext() if EXTENTS[name] == {"block"} else pytest.warns(NotCompiledWarning):
        model, ours = pair(name)
    assert {outcome.compiled for outcome in report(ours).values()} == EXTENTS[name]
    inputs = make_inputs(model)
    assert_close(ours(**inputs).logits, model(**inputs).logits, TOLERANCE)


def test_the_sweep_and_its_table_have_every_moe_type():
    types = find_moe_types()
    assert set(map(model_type, CASES)) | BROKEN.keys() >= types
    assert all(f"| `{name}` |" in DOCUMENT.read_text() for name in types)


@pytest.mark.parametrize("case", GOLDEN_CONFIGS)
def test_golden(case, way):
    family = GOLDEN_CONFIGS[case]["model_type"]
    fields = {"num_attention_heads": 1, "num_key_value_heads": 1} | GOLDEN_CONFIGS[case]
    fields["model_type"] = "llama4_text" if family == "llama4" else family
    config = transformers.AutoConfig.for_model(**fields, experts_implementation="moe_mlir")
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    block = getattr(modeling, BLOCK_CLASSES[family])(config).eval()
    tensors = load_file(GOLDEN / f"{case}.safetensors")
    block.load_state_dict({name: tensors[f"state.{name}"] for name in block.state_dict()})
    if way == "accelerate":
        accelerate(block, config=config)

    # The hook's backward pass has only the forms above, and each shape would cost a compilation.
    trains = way == "accelerate" or case in ("deepseek_v3", "gpt_oss")
    x = tensors["input"].requires_grad_()
    with CompiledCalls() as calls, torch.set_grad_enabled(trains):
        y = first(block(x)).view(x.shape)
    assert calls.count == (way == "accelerate" or family not in ("llama4", "switch_transformers"))
    assert_close(y.detach(), tensors["expected.output"])
    if trains:
        y.backward(tensors["grad_output"])
        for name, leaf in [("input", x), *block.named_parameters()]:
            assert_close(leaf.grad, tensors[f"expected.grad.{name}"])


def test_generate(way):
    model, ours = pair(way=way)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True}
    prompt = make_inputs(model)["input_ids"]
    expected, actual = (m.generate(prompt, output_logits=True, **options) for m in (model, ours))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), TOLERANCE)


def test_fine_tuning_with_an_auxiliary_loss_and_checkpointing(way):
    losses = []
    for model in pair(way=way, router_aux_loss_coef=0.5):
        model.train().gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        inputs = make_inputs(model)
        for _ in range(3):
            outputs = model(**inputs, labels=inputs["input_ids"], output_router_logits=True)
            optimizer.zero_grad()
            outputs.loss.backward()
            optimizer.step()
            losses.append(torch.stack([outputs.loss, outputs.aux_loss]).detach())
    assert losses[2][0] < losses[0][0]
    assert_close(torch.stack(losses[3:]), torch.stack(losses[:3]), TOLERANCE)


@pytest.mark.parametrize("name", ["mixtral", "switch_transformers"])
def test_save_pretrained(name, tmp_path):
    model, ours = pair(name)
    ours.save_pretrained(tmp_path)
    assert "moe_mlir" not in (tmp_path / "config.json").read_text()
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="moe_mlir")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def step(block):
    optimizer = torch.optim.SGD(block.parameters(), lr=0.01)
    first(block(tokens())).sum().backward()
    optimizer.step()


def halved(block):
    return {name: tensor / 2 for name, tensor in block.state_dict().items()}


def replace_data(block):
    for parameter in block.parameters():
        parameter.data = parameter.data / 2


UPDATES = {
    "step": step,
    "load": lambda block: block.load_state_dict(halved(block)),
    "assign": lambda block: block.load_state_dict(halved(block), assign=True),
    "in_place": lambda block: [parameter.data.mul_(2) for parameter in block.parameters()],
    "data": replace_data,
    "to": lambda block: block.bfloat16().float(),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize(
    "name, way",
    [("mixtral", "hook"), ("mixtral", "accelerate"), ("switch_transformers", "accelerate")],
)
def test_nothing_is_stale(name, way, update):
    block, ours = map(find_block, pair(name, way))
    with torch.no_grad():
        before = ours(tokens())
    UPDATES[update](block)
    UPDATES[update](ours)
    with torch.no_grad():
        assert count_calls(ours, tokens()) == 1
        assert not torch.allclose(ours(tokens()), before)
        assert_close(ours(tokens()), block(tokens()))
    if name == "switch_transformers" and update != "data":
        assert len({p.untyped_storage().data_ptr() for p in ours.experts.parameters()}) == 2


@torch.no_grad()
def test_another_dtype_keeps_an_f32_selection_bias_right(way):
    block, ours = map(find_block, pair("deepseek_v3", way))
    x = tokens(dtype=torch.bfloat16)
    y = ours.bfloat16()(x)
    assert y.dtype == torch.bfloat16
    assert_close(y.float(), block.bfloat16().float()(x.float()), 2e-2)


@torch.no_grad()
def test_autocast(way):
    block, ours = map(find_block, pair(way=way))
    x = tokens(dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        y = ours(x)
    assert y.dtype == torch.bfloat16
    assert_close(y.float(), block(x.float()), 2e-2)


class LargestResult(CompiledCalls):
    """Of the ops that are no views."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if isinstance(result, torch.Tensor) and not op.is_view and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", ["mixtral", "switch_transformers"])
@torch.no_grad()
def test_weights_are_shared_and_freed(name):
    model = build(name)
    parameters = dict(model.named_parameters())
    accelerate(model)
    assert all(p is parameters[key] for key, p in model.named_parameters())
    block = find_block(model)
    with LargestResult() as largest:
        block(tokens(2))
    assert largest.count == 1 and largest.elements <= tokens(2).numel()

    weight = weakref.ref(next(block.experts.parameters()))
    del model, parameters
    gc.collect()
    gc.disable()
    try:
        del block
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_has_its_own_weights(clone):
    block, ours = map(find_block, pair("switch_transformers"))
    ours(tokens())
    other = clone(ours)
    UPDATES["in_place"](ours)
    with LargestResult() as largest:
        y = other(tokens(2))
    assert largest.count == 1 and largest.elements <= y.numel()
    assert_close(y, block(tokens(2)))


def test_layers_of_one_shape_share_a_compilation(way, monkeypatch):
    compiled = []

    def compile_and_count(ir, *args, **options):
        compiled.append(ir)
        return moe_mlir.compile(ir, *args, **options)

    monkeypatch.setattr("moe_mlir.torch._program.compile", compile_and_count)
    _, ours = pair(way=way, intermediate_size=9)
    with torch.no_grad():
        assert count_calls(ours, make_inputs(ours)["input_ids"]) == 4
        ours(make_inputs(ours)["input_ids"][:, :1])
    assert len(compiled) == 1


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return 1.5 * self.base(x)


def double_result(module, args, result):
    return 2 * result


CHANGES = {
    "'experts.act_fn' is a Tanh": lambda b: setattr(b.experts, "act_fn", nn.Tanh()),
    "'experts._apply_gate' is patched": lambda b: setattr(
        b.experts, "_apply_gate", lambda both: both.chunk(2, -1)[1].tanh()
    ),
    "'gate.top_k' is 2": lambda b: setattr(b.gate, "top_k", 2),
    "'shared_expert.up_proj' is a Adapted": lambda b: setattr(
        b.shared_expert, "up_proj", Adapted(b.shared_expert.up_proj)
    ),
    "'shared_expert' has hooks": lambda b: b.shared_expert.register_forward_hook(double_result),
    "no use for 'shared_expert_gate.bias'": lambda b: setattr(
        b.shared_expert_gate, "bias", nn.Parameter(torch.ones(1))
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
@torch.no_grad()
def test_a_changed_block_gets_only_the_hook(reason, when):
    block = find_block(build("qwen2_moe"))
    block.experts.config._experts_implementation = "batched_mm"  # It calls _apply_gate.
    ours = copy.deepcopy(block)
    if when == "after":
        accelerate(ours)(tokens())
    CHANGES[reason](block)
    CHANGES[reason](ours)
    with pytest.warns(NotCompiledWarning, match=reason):
        y = accelerate(ours)(tokens())
    assert_close(y, block(tokens()))
    assert report(ours)[""].compiled == "experts" and reason in report(ours)[""].reason


@torch.no_grad()
def test_a_patched_class_is_noticed(monkeypatch):
    block, ours = map(find_block, pair())
    ours(tokens())
    monkeypatch.setattr(type(block.experts.act_fn), "forward", lambda self, x: x.tanh())
    with pytest.warns(NotCompiledWarning, match="forward is patched"):
        assert_close(ours(tokens()), block(tokens()))


@pytest.mark.parametrize(
    "name, fields", [("mixtral", {"router_jitter_noise": 0.1}), ("switch_transformers", {})]
)
@torch.no_grad()
def test_noise_in_training_is_kept(name, fields):
    block, ours = (find_block(model).train() for model in pair(name, **fields))
    torch.manual_seed(3)
    expected = block(tokens())
    torch.manual_seed(3)
    with pytest.warns(NotCompiledWarning, match="'router_jitter_noise' adds noise in training"):
        assert_close(ours(tokens()), expected)
    assert report(ours.eval()) == {"": Outcome("block")}


class Wrapped(torch.Tensor):
    """As libraries hold quantised or sharded weights."""


def test_foreign_weights_are_left_alone():
    block = find_block(build("mixtral"))
    block.experts.down_proj = nn.Parameter(block.experts.down_proj.data.as_subclass(Wrapped))
    with pytest.warns(NotCompiledWarning, match="left alone.*quantised or sharded"):
        accelerate(block)
    assert block.experts.config._experts_implementation == "eager"


@torch.no_grad()
def test_weights_that_become_unreadable_run_eagerly(way):
    block, ours = (find_block(model).double() for model in pair(way=way))
    x = tokens(dtype=torch.float64)
    with pytest.warns(NotCompiledWarning, match="is torch.float64"):
        assert torch.equal(ours(x), block(x))


@torch.no_grad()
def test_global_hooks_still_run(way):
    block, ours = map(find_block, pair(way=way))
    before = ours(tokens())
    with (
        nn.modules.module.register_module_forward_hook(
            lambda module, args, y: 2 * y if type(module) is type(block.experts.act_fn) else y
        ),
        pytest.warns(NotCompiledWarning, match="hooks"),
    ):
        assert_close(ours(tokens()), 2 * before)


def test_a_third_partys_experts_are_left_alone(monkeypatch):
    functions = transformers.integrations.moe.ExpertsInterface._global_mapping
    monkeypatch.setitem(functions, "identity", lambda experts, x, ids, weights: x)
    model = build("mixtral")
    model.set_experts_implementation("identity")
    with pytest.warns(NotCompiledWarning, match='left alone.*runs as "identity"'):
        accelerate(model)
    assert torch.equal(find_block(model)(tokens()), tokens())


def test_one_block_leaves_the_rest_of_its_model_alone():
    model = build("mixtral")
    accelerate(find_block(model))
    assert [outcome.compiled for outcome in report(model).values()] == ["block", *["nothing"] * 3]


def test_what_cannot_be_accelerated_says_why():
    with pytest.raises(TypeError, match="a model or a block, not a str"):
        accelerate("mixtral")
    with pytest.warns(NotCompiledWarning, match="Linear has no MoE block"):
        accelerate(nn.Linear(2, 2))
    with pytest.warns(NotCompiledWarning, match="give one as `config=`"):
        accelerate(find_block(build("llama4")))
    with pytest.warns(NotCompiledWarning, match="'phimoe' is not a known MoE family"):
        accelerate(build("phimoe"))


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort().values


@pytest.mark.parametrize("activation", [Sorted(), nn.PReLU()])
def test_an_activation_that_cannot_be_traced_still_runs(activation):
    model, ours = pair(way="hook")
    for each in (model, ours):
        find_block(each).experts.act_fn = copy.deepcopy(activation)
    with pytest.warns(NotCompiledWarning, match="MixtralExperts is not compiled whole"):
        assert largest_error(run_step(ours), run_step(model)) < TOLERANCE


@torch.no_grad()
def test_the_hook_follows_each_patch_and_a_parametrization():
    block, ours = map(find_block, pair(way="hook"))
    block.experts.config._experts_implementation = "batched_mm"
    for each in (block, ours):
        nn.utils.parametrize.register_parametrization(each.experts, "down_proj", nn.Tanh())
    for half in (0, 1):
        for each in (block, ours):
            each.experts._apply_gate = lambda both, half=half: both.chunk(2, -1)[half].tanh()
        assert_close(ours(tokens()), block(tokens()))


@pytest.mark.parametrize("remote", [0.5, 1.0])
def test_remote_slots_give_zeros(remote):
    results = []
    for model in pair("gpt_oss", "hook"):
        experts = find_block(model).experts
        torch.manual_seed(4)
        is_remote = torch.rand(9, 3) < remote
        ids = torch.rand(9, 12).topk(3).indices
        x, weights = tokens()[0].requires_grad_(), torch.rand(9, 3).requires_grad_()
        if results:  # The eager experts refuse the id.
            ids = ids.masked_fill(is_remote, 12)
        kept = ids.clone()
        y = experts(x, ids, weights * ~is_remote)
        assert torch.equal(ids, kept)
        results.append([y, *torch.autograd.grad(y.sum(), [x, weights, *experts.parameters()])])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "name, way",
    [("mixtral", "hook"), ("mixtral", "accelerate"), ("switch_transformers", "accelerate")],
)
def test_torch_compile(name, way):
    torch.compiler.reset()
    block, ours = map(find_block, pair(name, way))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (9, 4):
        results = []
        for function, module in ((block, block), (compiled, ours)):
            x = tokens(count).requires_grad_()
            y = function(x)
            leaves = [x, *module.parameters()]
            results.append([y, *torch.autograd.grad(y.sum(), leaves, materialize_grads=True)])
        for expected, actual in zip(*results, strict=True):
            assert_close(actual, expected)


@torch.no_grad()
def test_torch_compile_keeps_each_layers_settings_and_follows_changes():
    torch.compiler.reset()
    model, ours = pair("gpt_oss", "hook")
    blocks = [nn.ModuleList(layer.mlp for layer in m.model.layers[:2]) for m in (model, ours)]

    def run(layers, x):
        return layers[1](layers[0](x)[0])[0]

    compiled = torch.compile(run, fullgraph=True, backend="eager")
    for limit in (7.0, 0.5):
        for layers in blocks:
            layers[1].experts.limit = limit
        assert_close(compiled(blocks[1], tokens()), run(blocks[0], tokens()), TOLERANCE)


@torch.no_grad()
def test_export(way):
    block, ours = map(find_block, pair(way=way))
    program = torch.export.export(ours, (tokens(),), dynamic_shapes=({1: torch.export.Dim("t")},))
    assert "moe_mlir" in str(program.graph)
    assert_close(program.module()(tokens(4)), block(tokens(4)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on CUDA")
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "switch_transformers"])
@pytest.mark.parametrize("target", ["cuda"])
def test_on_cuda(name, way, target):
    block, ours = map(find_block, pair(name, way))
    x, on_gpu = tokens().requires_grad_(), tokens().cuda().requires_grad_()
    expected, actual = first(block(x)), first(ours.cuda()(on_gpu))
    expected.sum().backward()
    actual.sum().backward()
    assert_close(actual.cpu(), expected, TOLERANCE)
    assert_close(on_gpu.grad.cpu(), x.grad, TOLERANCE)
