"""MindSpeed's MoE layer, with DeepSpeed's options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import Parallel, compile, functional
from ._compiled import CompiledLayer, is_only_a_matrix
from ._data_parallel import watch_for_wrappers
from ._experts import SeparateExperts, StackedExperts, find_obstacle
from ._grouping import add_bias, apply_grouped
from ._groups import Group, join
from ._routing import Routing
from ._seeding import draw_expert
from ._tokens import FLOAT_TYPES, flatten_tokens
from .mixtral import MixtralMLP

_DEEPSPEED_KEYS = {
    "deepspeed_moe.gate.wg.": "moe_layer.gate.weight.",
    "deepspeed_moe.experts.deepspeed_experts.": "moe_layer.experts.experts.",
}
_loss_scale: float | Tensor = 1.0


class _InjectLoss(torch.autograd.Function):
    """Gives the output, whose backward pass then also starts that of the loss."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        one = gradient.new_ones((), dtype=torch.float32)
        return gradient, (one * _loss_scale).reshape(())


class Gate(nn.Module):
    def __init__(self, hidden_size: int, routing: Routing) -> None:
        super().__init__()
        self.weight = nn.Linear(hidden_size, routing.num_experts, bias=False, dtype=torch.float32)
        self.routing = routing

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in vars(self.routing).items() if value)


class MoELayer(CompiledLayer):
    """The gate and the experts, from tokens to their output, the two losses and the counts."""

    def __init__(
        self,
        gate: Gate,
        expert: nn.Module,
        ep_size: int,
        ep_group: Any,
        sequence_parallel: bool,
        schedule: dict[str, int],
        reset_experts: bool,
    ) -> None:
        super().__init__()
        self.gate, self.ep_size, self.schedule = gate, ep_size, schedule
        self.num_local_experts = gate.routing.num_experts // ep_size
        #: What the last call returned, without its graph.
        self.l_aux: Tensor | None = None
        self.exp_counts: Tensor | None = None
        self._choose_group(ep_group)

        seed = int(torch.randint(2**62, (), device="cpu"))
        numbers = range(self.first_expert, self.first_expert + self.num_local_experts)
        experts = (draw_expert(expert, seed if reset_experts else None, n) for n in numbers)
        self.experts: SeparateExperts | StackedExperts
        self.slices, self.recompute = Group(), "elementwise"
        self.sequence_parallel = sequence_parallel
        if obstacle := find_obstacle(expert, gate.weight.in_features):
            self.experts = SeparateExperts(experts, obstacle)
        else:
            self.experts = StackedExperts(experts, self.num_local_experts, expert)
            if isinstance(expert, MixtralMLP):
                self.slices, self.recompute = expert.slices, expert.recompute_policy
                self.sequence_parallel |= expert.sequence_parallel
        self.register_load_state_dict_post_hook(_tag_after_loading)
        self._forget_functions()

    def _choose_group(self, handle: Any) -> None:
        self.has_default_group = handle is None
        if handle is None and self.ep_size > 1 and dist.is_initialized():
            handle = dist.group.WORLD
        self.group = Group(handle)
        if not self.has_default_group:
            self._check_group()

    def _check_group(self) -> None:
        if self.group.size != self.ep_size:
            source = "the job, with no ep_group," if self.has_default_group else "ep_group"
            raise ValueError(f"ep_size is {self.ep_size}, but {source} has {self.group.size} ranks")

    def set_ep_group(self, ep_group: Any) -> None:
        self._choose_group(ep_group)
        self._forget_functions()

    @property
    def ep_group(self) -> Any:
        return None if self.has_default_group else self.group.handle

    @property
    def first_expert(self) -> int:
        """The global number of this rank's expert 0."""
        return self.group.rank % self.ep_size * self.num_local_experts

    def _tag_parameters(self) -> None:
        """Tells Megatron, DeepSpeed and DDP which gradients they are to add up."""
        for parameter in self.experts.parameters():
            vars(parameter).update(allreduce=False, group_name=f"ep_size_{self.ep_size}")
        # The compiled layer itself sums the gate's gradient over its slices.
        is_partial = self.sequence_parallel and self.slices.size == 1
        vars(self.gate.weight.weight).update(sequence_parallel=is_partial)
        if self.ep_size > 1:
            self.experts.shard = self.first_expert
            watch_for_wrappers()

    def _apply(self, fn: Any, recurse: bool = True) -> MoELayer:
        super()._apply(fn, recurse)
        self._tag_parameters()
        return self

    def _forget_functions(self) -> None:
        self._tag_parameters()
        super()._forget_functions()

    def _count_ranks(self) -> int:
        return self.ep_size * self.slices.size

    def _describe(self) -> dict[tuple[bool, bool], Callable[..., Any]]:
        """A function for each mode, with and without a mask."""
        if self.has_default_group:
            self._choose_group(None)
            self._check_group()
        outline, parallel = None, None
        if isinstance(self.experts, StackedExperts):
            outline = self.experts.outline
            if self._count_ranks() > 1:
                parallel = Parallel(
                    join(self.group, self.slices),
                    expert=self.ep_size,
                    tensor=self.slices.size,
                    sequence=self.sequence_parallel and self.slices.size > 1,
                    **self.schedule,
                )
        return {
            (training, masked): compile(
                _make_layer(self.gate.routing, outline, training, masked),
                recompute=self.recompute,
                parallel=parallel,
            )
            for training in (False, True)
            for masked in (False, True)
        }

    def _draw_seed(self, x: Tensor) -> Tensor:
        """From PyTorch's generator, which activation checkpointing rewinds."""
        seed = torch.randint(2**62, (1,), device=x.device)
        shard = self.group.rank
        if self.sequence_parallel:
            shard = shard * self.slices.size + self.slices.rank
        elif self.slices.size > 1:
            dist.broadcast(seed, self.slices.ranks[0], self.slices.handle)
        return torch.cat([seed, torch.full_like(seed, shard * x.shape[0])])

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        if not is_only_a_matrix(self.gate.weight):
            raise TypeError("the gate must be a plain nn.Linear, with no bias or adapter")
        function = self._get_functions()[self.training, mask is not None]
        arguments = [x, self.gate.weight.weight]
        if mask is not None:
            arguments.append(mask)
        if self.training and self.gate.routing.is_noisy:
            arguments.append(self._draw_seed(x))
        if isinstance(self.experts, StackedExperts):
            return tuple(function(*arguments, *self.experts.get_stacks()))
        rows, counts, slots, weights, *statistics = function(*arguments)
        return functional.combine(self._run_separately(rows, counts), slots, weights), *statistics

    def _run_separately(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self.ep_size == 1:
            return self.experts(rows, counts)
        group = self.group.handle
        results = self.experts(*functional.all_to_all(rows, counts, group))
        return functional.all_to_all(results, counts, group, back=True, size=len(rows))[0]


def _tag_after_loading(layer: MoELayer, _: Any) -> None:
    layer._tag_parameters()


def _make_layer(
    routing: Routing, expert: nn.Module | None, training: bool, masked: bool
) -> Callable[..., tuple[Tensor, ...]]:
    """The whole layer, or with no `expert` the part that comes before the experts."""

    def layer(x: Tensor, gate_weight: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        rest = iter(others)
        mask = next(rest) if masked else None
        seed = next(rest) if training and routing.is_noisy else None
        ids, weights, statistics = routing.route(x, gate_weight, mask, seed, training)
        rows, counts, slots = functional.dispatch(x, ids, routing.num_experts)
        if expert is None:
            return rows, counts, slots, weights, *statistics
        rows = apply_grouped(expert.train(training), rows, counts, list(rest))
        return functional.combine(rows, slots, weights), *statistics

    return layer


def _rename_deepspeed_keys(layer: MoE, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for theirs, ours in _DEEPSPEED_KEYS.items():
        for key in [key for key in state if key.startswith(prefix + theirs)]:
            state[prefix + ours + key.removeprefix(prefix + theirs)] = state.pop(key)


class MoE(nn.Module):
    """A mixture of `num_experts` copies of `expert`, over `ep_size` ranks.

    The positional arguments are MindSpeed's. The keywords are its global flags and DeepSpeed's
    further options. docs/drop-in.md describes them all.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        aux_loss_coef: float = 0.0,
        z_loss_coef: float = 0.0,
        ep_group: Any = None,
        noisy_gate_policy: str | None = None,
        no_drop: bool = False,
        dynamic_padding: bool = False,
        use_sinkhorn: bool = False,
        sequence_parallel: bool = False,
        *,
        use_rts: bool = False,
        enable_token_rearrange_opt: bool = False,
        use_pipe_experts: bool = False,
        pipe_experts_multi_data: int = 1,
        pipe_experts_multi_stream: bool = False,
        drop_tokens: bool = True,
        drop_policy: str | None = None,
        top2_2nd_expert_sampling: bool = False,
        use_residual: bool = False,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        reset_experts: bool = True,
    ) -> None:
        super().__init__()
        if ep_size < 1 or num_experts % ep_size:
            raise AssertionError(f"ep_size {ep_size} does not divide the {num_experts} experts")
        no_drop = no_drop or not drop_tokens
        if dynamic_padding and not no_drop:
            raise ValueError("dynamic_padding needs no_drop")
        if pipe_experts_multi_data < 1:
            raise ValueError(
                f"pipe_experts_multi_data must be positive, not {pipe_experts_multi_data}"
            )
        self.hidden_size, self.num_experts, self.ep_size = hidden_size, num_experts, ep_size
        self.num_local_experts = num_experts // ep_size
        self.aux_loss_coef, self.z_loss_coef = aux_loss_coef, z_loss_coef
        self.use_residual = use_residual
        routing = Routing(
            num_experts=num_experts,
            k=k,
            capacity_factor=capacity_factor,
            eval_capacity_factor=eval_capacity_factor,
            min_capacity=min_capacity,
            no_drop=no_drop,
            drop_policy=drop_policy,
            use_rts=use_rts,
            noisy_gate_policy=None if noisy_gate_policy == "None" else noisy_gate_policy,
            top2_2nd_expert_sampling=top2_2nd_expert_sampling,
            use_sinkhorn=use_sinkhorn,
        )
        schedule = {
            "chunks": pipe_experts_multi_data,
            "groups": self.num_local_experts,
            "streams": 2 if pipe_experts_multi_stream else 1,
        }
        self.moe_layer = MoELayer(
            Gate(hidden_size, routing),
            expert,
            ep_size,
            ep_group,
            sequence_parallel,
            schedule if use_pipe_experts else {},
            reset_experts,
        )
        if use_residual:
            self.mlp = expert
            self.coefficient = nn.Linear(hidden_size, 2)
        self.register_load_state_dict_pre_hook(_rename_deepspeed_keys)

    @property
    def ep_group(self) -> Any:
        return self.moe_layer.ep_group

    @staticmethod
    def set_loss_scale(scale: float | Tensor) -> None:
        """Multiplies the gradients that every layer injects from now on, in its backward pass."""
        global _loss_scale
        _loss_scale = scale.detach() if isinstance(scale, Tensor) else scale

    def forward(
        self, hidden_states: Tensor, used_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the output, the balance loss, and the routes that asked for each expert."""
        x, mask = flatten_tokens(hidden_states, self.hidden_size), None
        if x.dtype not in FLOAT_TYPES:
            raise TypeError(f"the input must be float32, bfloat16 or float16, not {x.dtype}")
        if used_token is not None:
            if used_token.numel() != x.shape[0]:
                raise ValueError(
                    f"used_token has {used_token.numel()} entries, for {x.shape[0]} tokens"
                )
            mask = used_token.reshape(-1) != 0
        output, l_aux, z_loss, counts = self.moe_layer(x, mask)
        output, counts = output.view(hidden_states.shape), counts.long()
        if self.use_residual:
            shares = self.coefficient(hidden_states).softmax(-1)
            output = output * shares[..., :1] + add_bias(self.mlp(hidden_states)) * shares[..., 1:]
        injected = [self.z_loss_coef * z_loss] if self.z_loss_coef > 0 else []
        if self.aux_loss_coef > 0:
            injected.append(self.aux_loss_coef * l_aux)
            l_aux = injected[-1].detach()
        if injected and z_loss.requires_grad:
            output = _InjectLoss.apply(output, sum(injected))
        if not torch.compiler.is_exporting():
            self.moe_layer.l_aux, self.moe_layer.exp_counts = l_aux.detach(), counts
        return output, l_aux, counts
