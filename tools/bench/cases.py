"""The layers that are timed, their floors, and the speed that each is meant to reach."""

from dataclasses import dataclass, replace
from typing import Any

ELEMENT_BYTES = {"bf16": 2, "f32": 4}
TORCH_DTYPES = {"bf16": "bfloat16", "f32": "float32"}
TOKEN_COUNTS = (1, 16, 512, 2048)
TRAINING_TOKEN_COUNTS = (512, 2048)
IN_PLACE_ALLOWANCE = 1.25


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(alpha * g) * (u + offset), with g and u clamped. The defaults give SwiGLU."""

    limit: float = float("inf")
    alpha: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class Model:
    """An MoE block of gated experts, weighted by a softmax over each token's top k logits."""

    title: str
    model_type: str
    hidden: int
    width: int
    experts: int
    top_k: int
    has_biases: bool = False
    activation: Activation = Activation()

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.width

    def in_miniature(self) -> "Model":
        title, top_k = f"{self.title} in miniature", min(self.top_k, 4)
        return replace(self, title=title, hidden=256, width=128, experts=8, top_k=top_k)


MODELS = {
    "qwen3": Model("Qwen3-30B-A3B", "qwen3_moe", 2048, 768, 128, 8),
    "granite": Model("Granite 1B", "granitemoe", 1024, 512, 32, 8),
    "mixtral": Model("Mixtral 8x7B", "mixtral", 4096, 14336, 8, 2),
    "gpt-oss": Model("gpt-oss-20b", "gpt_oss", 2880, 2880, 32, 4, True, Activation(7, 1.702, 1)),
}
# Shapes that GPU kernels are compared on, and that are no model's.
SHAPES = {
    "narrow": Model("Narrow experts", "qwen3_moe", 1536, 256, 128, 8),
    "wide": Model("Wide experts", "qwen3_moe", 4096, 2048, 64, 4),
    "many": Model("512 experts", "qwen3_moe", 2048, 512, 512, 10),
}


@dataclass(frozen=True)
class Layer:
    """A model's block in one dtype: what is compiled or loaded once for all token counts."""

    name: str
    dtype: str
    miniature: bool = False
    """Small enough for the emulator."""
    training: bool = False
    """A run is a forward and a backward pass, which gives every gradient."""

    @property
    def model(self) -> Model:
        model = (MODELS | SHAPES)[self.name]
        return model.in_miniature() if self.miniature else model

    @property
    def expert_bytes(self) -> int:
        return self.model.expert_parameters * ELEMENT_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        return self.model.experts * self.expert_bytes

    @property
    def resident_bytes(self) -> int:
        """The experts' weights and any gradients of them."""
        return (2 if self.training else 1) * self.weight_bytes

    @property
    def compile_options(self) -> list[str]:
        """For a tool that is given the layer's IR."""
        return ["--grad"] if self.training else []

    def config(self) -> dict[str, Any]:
        """The config.json of a one-layer model, for moe-import and for transformers."""
        model = self.model
        config = {
            "model_type": model.model_type,
            "dtype": TORCH_DTYPES[self.dtype],
            "num_hidden_layers": 1,
            "hidden_act": "silu",
            "hidden_size": model.hidden,
            "intermediate_size": model.width,
            "num_local_experts": model.experts,
            "num_experts_per_tok": model.top_k,
        }
        if model.model_type == "qwen3_moe":
            config["num_experts"] = config.pop("num_local_experts")
            config |= {"moe_intermediate_size": model.width, "norm_topk_prob": True}
        return config


@dataclass(frozen=True)
class Ceilings:
    """What moe-ceilings measured."""

    device: str
    bf16_instructions: bool
    f32_gflops: float
    bf16_gflops: float
    read_gbps: float
    bf16_method: str = ""

    def best_with(self, other: "Ceilings") -> "Ceilings":
        return replace(
            self,
            f32_gflops=max(self.f32_gflops, other.f32_gflops),
            bf16_gflops=max(self.bf16_gflops, other.bf16_gflops),
            read_gbps=max(self.read_gbps, other.read_gbps),
        )

    def gflops(self, dtype: str) -> float:
        return self.bf16_gflops if dtype == "bf16" else self.f32_gflops


@dataclass(frozen=True)
class Target:
    """At most `over_floor` times the floor; at least `over_peers` times the best peer's speed."""

    over_floor: float | None = None
    over_peers: float | None = None
    peer: str | None = None
    """The only peer that counts, if not all do."""

    def allowed_ms(self, floor_ms: float, best_peer_ms: float | None) -> float | None:
        """The longest time that meets the target; None if that needs a peer and none ran."""
        limits = [self.over_floor * floor_ms] if self.over_floor else []
        if self.over_peers:
            if best_peer_ms is None:
                return None
            limits.append(best_peer_ms / self.over_peers)
        return min(limits)


@dataclass(frozen=True)
class Case:
    layer: Layer
    tokens: int

    @property
    def forward_flop(self) -> int:
        """Of the experts alone."""
        model = self.layer.model
        return 2 * self.tokens * model.top_k * model.expert_parameters

    @property
    def backward_flop(self) -> int:
        return 2 * self.forward_flop if self.layer.training else 0

    @property
    def flop(self) -> int:
        return self.forward_flop + self.backward_flop

    @property
    def active_experts(self) -> float:
        """How many are expected to get a token under uniform routing."""
        model = self.layer.model
        return model.experts * (1 - (1 - model.top_k / model.experts) ** self.tokens)

    def floor_ms(self, ceilings: Ceilings) -> float:
        """The time for the arithmetic or for the experts' memory traffic, whichever is longer."""
        arithmetic_ns = self.flop / ceilings.gflops(self.layer.dtype)
        traffic = self.active_experts * self.layer.expert_bytes
        if self.layer.training:  # They are read again, and every expert's gradient is written.
            traffic = 2 * traffic + self.layer.weight_bytes
        return max(arithmetic_ns, traffic / ceilings.read_gbps) / 1e6

    def target(self, ceilings: Ceilings) -> Target:
        if self.layer.training:
            return Target(over_peers={"f32": 2, "bf16": 5}[self.layer.dtype], peer="grouped_mm")
        return _headline_targets(ceilings.bf16_instructions).get(self, Target(1.5, 1))


def _headline_targets(bf16_instructions: bool) -> dict[Case, Target]:
    bf16, f32 = Layer("qwen3", "bf16"), Layer("qwen3", "f32")
    # The peers are far from the floor in bf16 only where they have to emulate it.
    bf16_prefill = Target(over_peers=2 if bf16_instructions else 5)
    return {
        Case(bf16, 1): Target(over_floor=1.1),
        Case(bf16, 16): Target(over_floor=1.15),
        Case(bf16, 512): bf16_prefill,
        Case(bf16, 2048): bf16_prefill,
        Case(f32, 512): Target(over_peers=2),
        Case(f32, 2048): Target(over_peers=1.55),
    }


HEADLINE_CASES = tuple(_headline_targets(bf16_instructions=False))


@dataclass(frozen=True)
class Timing:
    """A median time, or the reason why there is none."""

    median_ms: float | None = None
    reason: str | None = None
