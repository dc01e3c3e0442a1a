"""`MoE`, as a replacement for MindSpeed's and DeepSpeed's."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from drop_in_cases import (
    CASES,
    HIDDEN,
    INNER,
    MLP,
    check_golden_layer,
    close,
    get_gradients,
    keep_from_fusing,
    load_case,
    make_mixtral,
)
from moe_mlir.torch import MoE
from torch import nn
from torch.utils.checkpoint import checkpoint

# The class draws its own noise, so cases that give theirs go through `functional`.
QUIET = [
    name
    for name, case in CASES.items()
    if "training" in case["options"]
    and "ranks" not in case
    and not any(key.startswith("noise.") for key in load_case(name))
]
GATE = "moe_layer.gate.weight.weight"


def make_layer(expert=None, **options):
    torch.manual_seed(0)
    return MoE(HIDDEN, expert or MLP(), **{"num_experts": 4, "k": 2} | options)


def run(layer, x, *arguments):
    """The output, and all gradients."""
    layer.zero_grad()
    x = x.clone().requires_grad_()
    output = layer(x, *arguments)[0]
    output.float().square().sum().backward()
    return {"output": output, "x": x.grad, **get_gradients(layer)}


@pytest.fixture
def x():
    return torch.randn(19, HIDDEN, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", QUIET)
def test_golden_layer(name):
    check_golden_layer(name)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a GPU")
@pytest.mark.parametrize("target", ["cuda"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", ["mindspeed_top2_aux_z_mixtral", "deepspeed_top3_drop_probs"])
def test_golden_layer_on_a_gpu(name, fused, target):
    check_golden_layer(name, fused=fused, device=target)


def test_golden_layer_with_experts_that_do_not_fuse():
    check_golden_layer("mindspeed_top1_no_drop_empty_expert", fused=False)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks(ranks, tmp_path):
    script = Path(__file__).with_name("drop_in_ranks.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, script, str(ranks), tmp_path], env=env, check=True, timeout=600)


class Megatron(MLP):
    """Leaves its biases to be added later."""

    def forward(self, x):
        inner = F.linear(x, self.w1.weight) + self.w1.bias
        return torch.matmul(F.relu(inner, inplace=True), self.w2.weight.t()), self.w2.bias


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(HIDDEN, 2 * INNER) / 4)
        self.down = nn.Parameter(torch.randn(HIDDEN, INNER) / 4)
        self.scale = nn.Parameter(torch.rand(HIDDEN))
        self.bias = nn.Parameter(torch.rand(2 * INNER))
        self.prelu = nn.PReLU(INNER)
        self.slope = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        gate, up = torch.addmm(self.bias, x.to(self.up.dtype), self.up).chunk(2, -1)
        up = self.prelu(up)
        return x + self.scale * ((gate * torch.sigmoid(self.slope * gate) * up) @ self.down.T)


@pytest.mark.parametrize("make_expert", [Megatron, Bare])
def test_fused_experts_match_their_own_forward(make_expert, x):
    fused, separate = make_layer(make_expert()), make_layer(keep_from_fusing(make_expert()))
    assert "4 x fused" in repr(fused)
    separate.load_state_dict(fused.state_dict())
    close(run(fused, x), run(separate, x), atol=1e-4)


class Centred(MLP):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Averaged(MLP):
    def forward(self, x):
        return super().forward(x) / x.shape[0]


class Cumulative(MLP):
    def forward(self, x):
        return super().forward(x).cumsum(1)


@pytest.mark.parametrize(
    ("expert", "reason"),
    [
        (Centred(), "reduction"),
        (Averaged(), "number of its rows"),
        (Cumulative(), "cumsum"),
        (nn.Sequential(MLP(), nn.Softmax(0)), "reduction"),
        (nn.Sequential(MLP(), nn.Dropout(0.5)), "dropout"),
        (nn.Sequential(MLP(), nn.LayerNorm(HIDDEN)), "layer_norm"),
        (nn.Sequential(MLP(), nn.BatchNorm1d(HIDDEN)), "buffers"),
        (nn.Identity(), "no parameters"),
    ],
)
@torch.no_grad()
def test_other_experts_run_as_they_are(expert, reason, x):
    layer = make_layer(expert, k=1, no_drop=True).eval()
    assert reason in repr(layer).partition("not fused")[2].splitlines()[0]
    weights, ids = F.linear(x, layer.state_dict()[GATE]).softmax(1).max(1)
    output = layer(x)[0]
    for number, module in enumerate(layer.moe_layer.experts.experts):
        rows = ids == number
        close(output[rows], module(x[rows]) * weights[rows, None])


@pytest.mark.parametrize("make_expert", [MLP, make_mixtral, Bare])
def test_experts_start_apart_unless_asked(make_expert):
    expert = make_expert()
    name, given = next(iter(expert.state_dict().items()))

    def get_weights(**options):
        state = make_layer(expert, **options).state_dict()
        return [state[f"moe_layer.experts.experts.{number}.{name}"] for number in range(4)]

    drawn = get_weights()
    assert len({weight[0, 0].item() for weight in drawn}) == 4
    assert all(0.8 < weight.std() / given.std() < 1.25 for weight in drawn)
    assert all(torch.equal(weight, given) for weight in get_weights(reset_experts=False))
    expert.requires_grad_(False)
    assert all(torch.equal(weight, given) for weight in get_weights())


def test_an_initialiser_reaches_fused_experts():
    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.xavier_normal_(module.weight)
            if module.bias is not None:
                module.bias.data = torch.rand_like(module.bias)

    fused = make_layer(MLP()).apply(initialise)
    separate = make_layer(keep_from_fusing(MLP())).apply(initialise)
    close(fused.state_dict(), separate.state_dict(), rtol=0, atol=0)


def test_state_dict_has_mindspeeds_keys_and_takes_deepspeeds():
    source, target = (nn.Sequential(MoE(HIDDEN, MLP(bias=False), 2)) for _ in range(2))
    state = source.state_dict()
    experts = [f"0.moe_layer.experts.experts.{e}.w{n}.weight" for e in (0, 1) for n in (1, 2)]
    assert list(state) == [f"0.{GATE}", *experts]
    theirs = {
        key.replace("moe_layer.gate.weight", "deepspeed_moe.gate.wg").replace(
            "moe_layer.experts.experts", "deepspeed_moe.experts.deepspeed_experts"
        ): value
        for key, value in state.items()
    }
    target.load_state_dict(theirs)
    close(target.state_dict(), state, rtol=0, atol=0)

    extra = experts[0].replace("experts.0", "experts.2")
    state[extra] = state.pop(experts[0])
    assert tuple(target.load_state_dict(state, strict=False)) == ([experts[0]], [extra])
    with pytest.raises(RuntimeError, match=f"size mismatch for {experts[1]}"):
        target.load_state_dict({experts[1]: torch.zeros(3)}, strict=False)


@torch.no_grad()
def test_copies_and_updates(x):
    layer = make_layer(make_mixtral())
    before = layer(x)[0]
    with torch.device("meta"):
        assigned = make_layer(make_mixtral())
    assigned.load_state_dict(layer.state_dict(), assign=True)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), assigned):
        assert torch.equal(twin(x)[0], before)
        assert not any(p.allreduce for p in twin.moe_layer.experts.parameters())
    for parameter in layer.moe_layer.experts.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(layer.parameters(), lr=0.1).step()
    reloaded = make_layer(make_mixtral())
    reloaded.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x)[0], reloaded(x)[0])
    assert not torch.allclose(layer(x)[0], before)


@pytest.mark.parametrize("fused", [True, False])
def test_sixteen_bits(fused, x):
    layer = make_layer(MLP() if fused else keep_from_fusing(MLP())).bfloat16().float()
    x = x.bfloat16()
    expected = run(layer, x.float())["output"]
    with torch.autocast("cpu"), torch.no_grad():
        mixed = layer(x.float())[0]
    results = run(layer.to(torch.bfloat16), x)
    assert {tensor.dtype for tensor in (mixed, *results.values())} == {torch.bfloat16}
    for output in (mixed, results["output"]):
        close(output.float(), expected, rtol=0.02, atol=0.01)


def test_injected_gradients_follow_the_loss_scale(x):
    plain, injecting = make_layer(k=1), make_layer(k=1, aux_loss_coef=0.5, z_loss_coef=0.25)
    output, l_aux, _ = plain(x)
    z_loss = plain.moe_layer.gate.weight(x).logsumexp(1).square().mean()
    (output.sum() + 8 * (0.5 * l_aux + 0.25 * z_loss)).backward()
    output, scaled, _ = injecting(x)
    assert not scaled.requires_grad and scaled == 0.5 * l_aux == injecting.moe_layer.l_aux
    MoE.set_loss_scale(torch.tensor([8.0]))
    try:
        output.add_(1).sum().backward()
    finally:
        MoE.set_loss_scale(1.0)
    close(get_gradients(injecting), get_gradients(plain))


def test_masked_tokens_count_nowhere(x):
    layer = make_layer(no_drop=True, aux_loss_coef=0.5)
    expected, counts = run(layer, x), layer.moe_layer.exp_counts
    padded = torch.cat([x, torch.full((5, HIDDEN), torch.nan)])
    for key in ("output", "x"):
        expected[key] = F.pad(expected[key], (0, 0, 0, 5))
    close(run(layer, padded, (torch.arange(24) < 19).float()), expected)
    assert torch.equal(layer.moe_layer.exp_counts, counts)


def test_no_tokens():
    results = run(make_layer(aux_loss_coef=0.5), torch.zeros(0, 2, HIDDEN))
    assert results["output"].shape == (0, 2, HIDDEN)
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize(
    "noise",
    [
        {"k": 1, "use_rts": True},
        {"k": 2, "noisy_gate_policy": "Jitter"},
        {"k": 2, "noisy_gate_policy": "RSample"},
        {"k": 2, "top2_2nd_expert_sampling": True},
    ],
)
@torch.no_grad()
def test_noise_is_new_at_each_step_and_off_in_evaluation(noise, x):
    layer = make_layer(nn.Identity(), capacity_factor=0.5, **noise)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert torch.equal(layer.eval()(x)[0], make_layer(nn.Identity(), k=noise["k"])(x)[0])


def test_checkpointing_repeats_the_noise(x):
    layer = make_layer(noisy_gate_policy="Jitter")
    torch.manual_seed(2)
    expected = run(layer, x)
    for reentrant in (False, True):
        torch.manual_seed(2)
        layer.zero_grad()
        output = checkpoint(layer, x.clone().requires_grad_(), use_reentrant=reentrant)[0]
        output.square().sum().backward()
        assert torch.equal(get_gradients(layer)[GATE], expected[GATE])


def test_layer_keeps_no_graph(x):
    layer, x = make_layer(), x.clone().requires_grad_()
    layer(x)
    kept = weakref.ref(x)
    del x
    gc.collect()
    assert kept() is None


def test_torch_compile_and_export_take_the_whole_layer(x):
    layer = make_layer(aux_loss_coef=0.5)
    expected = run(layer, x)
    close(torch.export.export(layer, (x,)).module()(x)[0], expected["output"])
    layer.compile(fullgraph=True, backend="aot_eager")
    close(run(layer, x), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ep_size": 3}, AssertionError, "3 does not divide the 4 experts"),
        ({"k": 5}, ValueError, "k must be from 1 to the 4 experts"),
        ({"noisy_gate_policy": "jitter"}, ValueError, "noisy_gate_policy must be"),
        ({"drop_policy": "last"}, ValueError, "drop_policy must be"),
        ({"k": 1, "use_rts": True, "drop_policy": "probs"}, ValueError, "give one"),
        ({"dynamic_padding": True}, ValueError, "needs no_drop"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor must be positive"),
        ({"pipe_experts_multi_data": 0}, ValueError, "must be positive"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        make_layer(**options)


@torch.no_grad()
def test_bad_calls(x):
    with pytest.raises(ValueError, match=r"shape \[..., 24\], but got \[24, 19\]"):
        make_layer()(x.T)
    with pytest.raises(ValueError, match="3 entries, for 19 tokens"):
        make_layer()(x, torch.ones(3))
    with pytest.raises(ValueError, match="must keep its input's shape"):
        make_layer(nn.Linear(HIDDEN, 3))(x)
    with pytest.raises(ValueError, match="ep_size is 2, but the job"):
        make_layer(ep_size=2)(x)
    with pytest.raises(TypeError, match="not torch.float64"):
        make_layer().double()(x.double())
    layer = make_layer()
    layer.moe_layer.gate.weight = nn.Linear(HIDDEN, 4)
    with pytest.raises(TypeError, match="no bias or adapter"):
        layer(x)
