"""MindSpeed's tensor-parallel Mixtral MLP."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import Compiled, Parallel, Step, compile
from ._compiled import CompiledLayer, has_hooks, is_only_a_matrix
from ._groups import Group
from ._tokens import flatten_tokens


class _Initializer:
    """Megatron's are closures. A pickle leaves those behind, as the weights do not need them."""

    def __init__(self, fill: Callable[[Tensor], Any] | None) -> None:
        self.fill = fill

    def __call__(self, weight: Tensor) -> None:
        if self.fill is None:
            raise RuntimeError("the config's init method was None, or did not survive pickling")
        self.fill(weight)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Initializer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.fill)
        except (pickle.PicklingError, AttributeError, TypeError):
            return _Initializer, (None,)
        return _Initializer, (self.fill,)


class _DeferWeights(torch.autograd.Function):
    """Gives the input's gradient, and queues the step for those of the weights."""

    @staticmethod
    def forward(ctx: Any, function: Compiled, queue: list[Step], *arguments: Tensor) -> Tensor:
        ctx.step, ctx.queue = function.start(*arguments), queue
        ctx.save_for_backward(*arguments)
        return ctx.step.results[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        count = len(ctx.saved_tensors)  # Raises if one has changed since the forward pass.
        gradients = ctx.step.backward(gradient)
        ctx.queue.append(ctx.step)
        return None, None, *map(gradients.get, range(count))


class MixtralMLP(CompiledLayer):
    """w2(silu(w1(x)) * w3(x)). Each rank of `tp_group` holds a slice of the inner width."""

    def __init__(
        self,
        config: Any,
        *,
        tp_group: Any = None,
        sequence_parallel: bool = False,
        recompute_activation: bool = False,
        defer_weight_gradients: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_dim, self.ffn_dim = config.hidden_size, config.ffn_hidden_size
        self.slices = Group(tp_group)
        if self.ffn_dim % self.slices.size:
            raise ValueError(
                f"the {self.slices.size} ranks of tp_group do not divide ffn_hidden_size "
                f"{self.ffn_dim}"
            )
        self.sequence_parallel = sequence_parallel
        self.recompute_activation = recompute_activation
        self.defer_weight_gradients = defer_weight_gradients
        self._deferred: list[Step] = []
        self.act_fn: Callable[[Tensor], Tensor] = F.silu
        self.layer_number: int | None = None
        self._init_method = _Initializer(config.init_method)
        self._output_init_method = _Initializer(config.output_layer_init_method)

        def make_linear(inputs: int, outputs: int) -> nn.Linear:
            dtype = getattr(config, "params_dtype", None)
            linear = nn.Linear(inputs, outputs, bias=False, device="meta", dtype=dtype)
            return linear.to_empty(device=torch.get_default_device())

        width = self.ffn_dim // self.slices.size
        self.w1 = make_linear(self.hidden_dim, width)
        self.w2 = make_linear(width, self.hidden_dim)
        self.w3 = make_linear(self.hidden_dim, width)
        self.reset_parameters()
        self._forget_functions()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws whole matrices, so that they do not depend on the number of slices."""
        for linear, axis, initialize in (
            (self.w1, 0, self._init_method),
            (self.w2, 1, self._output_init_method),
            (self.w3, 0, self._init_method),
        ):
            shape = list(linear.weight.shape)
            shape[axis] = self.ffn_dim
            whole = linear.weight.new_empty(shape, dtype=torch.float32)
            initialize(whole)
            linear.weight.copy_(whole.chunk(self.slices.size, axis)[self.slices.rank])

    @property
    def recompute_policy(self) -> str:
        return "elementwise" if self.recompute_activation else "none"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("act_fn", "recompute_activation", "sequence_parallel") and self._functions:
            self._forget_functions()

    def _count_ranks(self) -> int:
        return self.slices.size

    def _describe(self) -> Any:
        activate, parallel = self.act_fn, None

        def mlp(x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
            return F.linear(activate(F.linear(x, w1)) * F.linear(x, w3), w2)

        if self.slices.size > 1:
            parallel = Parallel(
                self.slices.handle, tensor=self.slices.size, sequence=self.sequence_parallel
            )
        return compile(mlp, recompute=self.recompute_policy, parallel=parallel)

    def _is_wrapped(self) -> bool:
        """Whether a linear layer is more than its matrix, or the activation could change unseen."""
        return isinstance(self.act_fn, nn.Module) or any(
            not is_only_a_matrix(w) or has_hooks(w) for w in (self.w1, self.w2, self.w3)
        )

    def _get_arguments(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        if self._is_wrapped():
            raise TypeError(
                "on several ranks or with deferred gradients, w1, w2 and w3 must be plain "
                "nn.Linear with no bias, and act_fn a function"
            )
        x = flatten_tokens(hidden_states, self.hidden_dim)
        return x, self.w1.weight, self.w2.weight, self.w3.weight

    def forward(self, hidden_states: Tensor) -> Tensor:
        is_simple = self.slices.size == 1 and not self.defer_weight_gradients
        # Parameters without memory are those of an expert that `MoE` is tracing.
        if next(self.parameters()).is_meta or (self._is_wrapped() and is_simple):
            inner = self.act_fn(self.w1(hidden_states)) * self.w3(hidden_states)
            return self.w2(inner)
        function, arguments = self._get_functions(), self._get_arguments(hidden_states)
        is_learning = torch.is_grad_enabled() and any(w.requires_grad for w in arguments[1:])
        if self.defer_weight_gradients and is_learning:
            function = partial(_DeferWeights.apply, function, self._deferred)
        return function(*arguments).view(hidden_states.shape)

    def backward_weights(self) -> None:
        """Adds to each weight's `grad` what the backward passes so far have deferred."""
        weights = {1: self.w1.weight, 2: self.w2.weight, 3: self.w3.weight}
        while self._deferred:
            for position, gradient in self._deferred.pop(0).weight_gradients().items():
                weight = weights[position]
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_deferred": []}

    def extra_repr(self) -> str:
        return (
            f"tensor_parallel={self.slices.size}, sequence_parallel={self.sequence_parallel}, "
            f"recompute_activation={self.recompute_activation}"
        )


MixtralParallelMLPBM = MixtralMLP
