"""The MoE module of DeepSpeed's inference engine, version 2."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Frozen, compile, functional
from ._deepspeed import DSMoEBase, DSMoEConfig, make_parameter, register
from ._routing import score
from ._tokens import FLOAT_TYPES, flatten_tokens

_tanh_gelu = functools.partial(F.gelu, approximate="tanh")
#: In the order of DeepSpeed's `ActivationType`: each function, and whether it gates.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "GELU": (F.gelu, False),
    "RELU": (F.relu, False),
    "SILU": (F.silu, False),
    "GEGLU": (_tanh_gelu, True),
    "REGLU": (F.relu, True),
    "SIGLU": (F.silu, True),
    "IDENTITY": (torch.positive, False),
}


def _find_activation(config: Any) -> tuple[Callable[[Tensor], Tensor], bool] | None:
    if isinstance(config.activation, str):
        return _ACTIVATIONS.get(config.activation.upper())
    return dict(enumerate(_ACTIVATIONS.values())).get(config.activation)


def _get_dtype(dtype: Any) -> Any:
    """A config's default is a `DtypeEnum` in some versions of DeepSpeed."""
    return getattr(dtype, "value", dtype)


def _find_fault(config: Any) -> str | None:
    dtype = _get_dtype(config.input_dtype)
    if dtype not in FLOAT_TYPES or _get_dtype(config.output_dtype) != dtype:
        return (
            "input_dtype and output_dtype must be the same one of fp16, bf16 and fp32, but are "
            f"{config.input_dtype} and {config.output_dtype}"
        )
    if not 1 <= config.top_k <= config.n_experts:
        return f"top_k must be from 1 to the {config.n_experts} experts, not {config.top_k}"
    if _find_activation(config) is None:
        return f"there is no activation {config.activation!r}"
    return None


def _get_shapes(config: Any, is_gated: bool) -> dict[str, tuple[int, ...]]:
    """Of the weights, in the order in which `forward` takes them."""
    experts, hidden, inner = config.n_experts, config.model_dim, config.intermediate_features
    first = 2 * inner if is_gated else inner
    return {
        "gate_w": (experts, hidden),
        "mlp_1_w": (experts, first, hidden),
        "mlp_2_w": (experts, hidden, inner),
        "mlp_1_b": (experts, first),
        "mlp_2_b": (experts, hidden),
    }


@register
class InferenceMoE(DSMoEBase):
    """A dropless layer on weights that its hooks have packed.

    `implementation_config` may name a "device", by default the current GPU or else the CPU.
    """

    @staticmethod
    def name() -> str:
        return "moe_mlir"

    @staticmethod
    def config_class() -> Any:
        return DSMoEConfig

    @staticmethod
    def supports_config(config: Any) -> bool:
        return _find_fault(config) is None

    def __init__(self, config: Any, implementation_config: dict[str, Any] | None = None) -> None:
        if fault := _find_fault(config):
            raise ValueError(fault)
        options = implementation_config or {}
        super().__init__(config, options)
        activation = _find_activation(config)
        assert activation
        self._activate, self._is_gated = activation
        self._shapes = _get_shapes(config, self._is_gated)
        device = options.get("device", "cuda" if torch.cuda.is_available() else "cpu")
        self._output = torch.zeros(
            config.max_tokens, config.model_dim, dtype=_get_dtype(config.input_dtype), device=device
        )
        # The hooks pack for one function, before it is known whether there will be biases.
        self._zeros = [self._output.new_zeros(self._shapes[f"mlp_{n}_b"]) for n in (1, 2)]

    def _layer(self, x: Tensor, gate_w: Tensor, *weights: Tensor) -> Tensor:
        config, (w1, w2, b1, b2) = self._config, weights
        gate = functional.gate(score(x, gate_w), config.top_k, renormalize=config.normalize_scores)
        rows, counts, slots = functional.dispatch(x, gate.ids, config.n_experts)
        h = functional.expert_matmul(rows, w1, counts, b1)
        h = self._activate(h[:, 0::2]) * h[:, 1::2] if self._is_gated else self._activate(h)
        return functional.combine(functional.expert_matmul(h, w2, counts, b2), slots, gate.weights)

    @functools.cached_property
    def _function(self) -> Frozen:
        shapes = [(2, self._config.model_dim), *self._shapes.values()]
        examples = [self._output.new_empty(shape, device="meta") for shape in shapes]
        with torch.autocast("cpu", enabled=False):
            return compile(self._layer, dynamic=[0]).freeze(*examples)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_function"}

    def _transform(self, name: str, param: Tensor) -> Tensor:
        if param.shape != self._shapes[name]:
            raise ValueError(
                f"expected {name} of shape {list(self._shapes[name])}, but got {list(param.shape)}"
            )
        position = 1 + list(self._shapes).index(name)
        return make_parameter(self._function.pack(position, param.to(self._output)))

    def transform_gate_param(self, param: Tensor) -> Tensor:
        return self._transform("gate_w", param)

    def transform_moe_mlp_1_param(self, param: Tensor) -> Tensor:
        return self._transform("mlp_1_w" if param.dim() == 3 else "mlp_1_b", param)

    def transform_moe_mlp_2_param(self, param: Tensor) -> Tensor:
        return self._transform("mlp_2_w" if param.dim() == 3 else "mlp_2_b", param)

    @property
    def output(self) -> Tensor:
        return self._output

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Takes `[batch_metadata,] gate_w, mlp_1_w, mlp_2_w, mlp_1_b=None, mlp_2_b=None`.

        Gives the first rows of `output`, which the next call overwrites.
        """
        if args and not isinstance(args[0], Tensor):
            kwargs["batch_metadata"], *weights = args
            return self._run(hidden_states, *weights, **kwargs)
        return self._run(hidden_states, *args, **kwargs)

    def _run(
        self,
        hidden_states: Tensor,
        gate_w: Tensor,
        mlp_1_w: Tensor,
        mlp_2_w: Tensor,
        mlp_1_b: Tensor | None = None,
        mlp_2_b: Tensor | None = None,
        *,
        batch_metadata: Any = None,
    ) -> Tensor:
        x = flatten_tokens(hidden_states.detach(), self._config.model_dim)
        if len(x) > len(self._output):
            raise ValueError(f"got {len(x)} tokens, but max_tokens is {len(self._output)}")
        output = self._output[: len(x)]
        if x.untyped_storage().data_ptr() == output.untyped_storage().data_ptr():
            x = x.clone()
        live = min(getattr(batch_metadata, "current_tokens", len(x)), len(x))
        biases = [
            z if b is None else b for b, z in zip((mlp_1_b, mlp_2_b), self._zeros, strict=True)
        ]
        self._function(x[:live], gate_w, mlp_1_w, mlp_2_w, *biases, out=output[:live])
        output[live:] = 0
        return output.view(hidden_states.shape)
