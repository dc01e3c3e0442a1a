"""Runs a whole block as the layer that the importer makes of its config."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import moe_mlir
import moe_mlir.torch
from moe_mlir.torch._signature import Signature
from moe_mlir.transformers import _weights
from moe_mlir.transformers._changes import (
    Path,
    Plan,
    Refusal,
    guard_settings,
    module_at,
    recall,
    to_path,
)
from moe_mlir.transformers._differences import build_reference, check_is_alike, is_recorder

RESULT_NAME = re.compile(r'moe\.name = "(\w+)"')


class Origin(NamedTuple):
    """What a block was built from. Of a block that came alone, the layer is not known."""

    cls: Any
    config: Any
    layer: int | None


class Argument(NamedTuple):
    pieces: tuple[tuple[Path, str], ...]
    is_stacked: bool
    dtype: torch.dtype
    is_trained: bool


def _list_tensors(block: nn.Module) -> dict[str, Tensor]:
    parameters = dict(block.named_parameters(remove_duplicate=False))
    return parameters | dict(block.named_buffers(remove_duplicate=False))


def _import(tensors: dict[str, Tensor], config: Any, layer: int, **options: Any) -> moe_mlir.Module:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and (fault := _weights.find_fault(name, tensor)):
            raise Refusal(fault)
    table = {
        name: (_weights.DTYPE_NAMES.get(tensor.dtype, "i8"), tuple(tensor.shape))
        for name, tensor in tensors.items()
    }
    text = config.to_json_string(use_diff=False)
    try:
        return moe_mlir.import_layer(text, table, layer=layer, prefix="", as_module=True, **options)
    except moe_mlir.CompileError as error:
        reason = re.sub(r"^'config': |; `moe-import.*", "", str(error))
        raise Refusal(reason.replace("'tensors' has", "it has")) from error


def _plan_layer(block: nn.Module, origin: Origin, layer: int, training: bool) -> Plan:
    recorded = tuple(
        to_path(path)
        for path, module in block.named_modules()
        if path and any(map(is_recorder, module._forward_hooks.values()))
    )
    # The reference comes first, so that a patch is named rather than what follows from it. But
    # only blocks that the importer knows are sure to be built this way.
    try:
        reference = build_reference(origin.cls, origin.config, layer)
    except (TypeError, AttributeError, IndexError) as error:
        _import({}, origin.config, layer)
        raise Refusal(f"the config does not build a {origin.cls.__name__}: {error}") from error
    check_is_alike(block, origin.cls, reference)
    tensors = _list_tensors(block)
    signature = Signature(
        _import(tensors, origin.config, layer, training=training, router_logits=bool(recorded))
    )

    expected = _list_tensors(reference)
    arguments = []
    for name, (size, *_), dtype, _ in signature.arguments:
        assert dtype
        if size is None:
            arguments.append(Argument((), False, dtype, True))
            continue
        names = [name.format(expert) for expert in range(size)] if "{}" in name else [name]
        pieces = tuple((to_path(each)[:-1], to_path(each)[-1]) for each in names)
        is_trained = expected[names[0]].requires_grad
        arguments.append(Argument(pieces, "{}" in name, dtype, is_trained))
        for each in names:
            del tensors[each]
    if tensors:
        raise Refusal(f"the importer has no use for '{next(iter(tensors))}'")
    results = tuple(
        RESULT_NAME.findall(signature.ir.partition("func.func")[2].partition(") -> ")[2])
    )
    return Plan(signature.ir, arguments=tuple(arguments), results=results, recorded=recorded)


def plan_block(block: nn.Module, origin: Origin, training: bool) -> Plan:
    """Raises Refusal, unless the compiled layer computes what the block does."""
    if origin.config is None:
        raise Refusal("it holds no config, so give one as `config=`")
    if origin.layer is not None:
        return _plan_layer(block, origin, origin.layer, training)
    refusals = []
    for layer in range(max(getattr(origin.config, "num_hidden_layers", 1), 1)):
        try:
            return _plan_layer(block, origin, layer, training)
        except Refusal as refusal:
            refusals.append(str(refusal))
    # A model's last layer is the least likely to be dense.
    raise Refusal(refusals[-1])


def _read_pieces(block: nn.Module, argument: Argument) -> list[Tensor]:
    return [getattr(module_at(block, path), name) for path, name in argument.pieces]


def _read(block: nn.Module, argument: Argument) -> Tensor:
    pieces = _read_pieces(block, argument)
    tensor = _weights.stack(pieces) if argument.is_stacked else pieces[0]
    # A selection bias is read in f32, and has no gradient.
    return tensor if argument.is_trained else tensor.detach().to(argument.dtype)


def _plan_installed(block: Any, training: bool, implementation: str | None) -> Plan:
    return plan_block(block, block._moe_mlir_origin, training)


@torch.compiler.assume_constant_result
def find_plan(block: Any) -> Plan:
    config = vars(block._modules.get("experts", block)).get("config")
    implementation = (
        None if config is None else vars(config).get("_experts_implementation_internal")
    )
    return recall(block, _plan_installed, implementation)


def _stack_experts(block: Any, *_: Any) -> None:
    for argument in block._moe_mlir_stacks:
        try:
            _weights.make_adjacent(_read_pieces(block, argument))
        except (KeyError, AttributeError):
            return  # Its experts have been replaced, and it no longer runs compiled.


class CompiledBlock(nn.Module):
    """Comes before a block's own class, which still runs it whenever a plan is refused."""

    _moe_mlir_origin: Origin
    _moe_mlir_stacks: tuple[Argument, ...]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        plan = find_plan(self)
        guard_settings(self, plan)
        if not plan.ir:
            return super().forward(hidden_states, *args, **kwargs)

        x = _weights.cast(hidden_states.flatten(0, -2), plan.arguments[0].dtype)
        weights = [_read(self, argument) for argument in plan.arguments[1:]]
        results = moe_mlir.torch.from_ir(plan.ir)(x, *weights)
        y, *others = results if len(plan.results) > 1 else (results,)
        for path in plan.recorded:
            router = module_at(self, path)
            for record in router._forward_hooks.values():
                record(router, (x,), others[-1])
        y = _weights.cast(y, hidden_states.dtype)
        if "rows" not in plan.results:
            y = y.view_as(hidden_states)
        return (y, others[0]) if "second" in plan.results else y

    def extra_repr(self) -> str:
        return "compiled by moe_mlir"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        _stack_experts(self)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_block, (self._moe_mlir_origin.cls,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _stack_experts(self)


@functools.cache
def _compiled_class(cls: type) -> Any:
    # transformers and accelerate know some classes by name.
    return type(cls.__name__, (CompiledBlock, cls), {})


def _new_block(cls: type) -> Any:
    return object.__new__(_compiled_class(cls))


def install(block: Any, origin: Origin, plan: Plan) -> None:
    block.__class__ = _compiled_class(origin.cls)
    block._moe_mlir_origin = origin
    block._moe_mlir_stacks = tuple(argument for argument in plan.arguments if argument.is_stacked)
    if block._moe_mlir_stacks:
        _stack_experts(block)
        block.register_load_state_dict_post_hook(_stack_experts)
