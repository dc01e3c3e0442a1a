"""Remembers how a module is run, until anything that it depends on changes."""

import inspect
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MEMO = "_moe_mlir_memo"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# What every module keeps, and so says nothing of what one computes.
BOOKKEEPING = vars(nn.Module()).keys() | {MEMO}

Path = tuple[str, ...]
Setting = tuple[Path, str, bool | int | float | str | None]


class NotCompiledWarning(UserWarning):
    """A block, or a part of one, runs in PyTorch."""


class Refusal(Exception):
    """Says why a module cannot be compiled."""


class Plan(NamedTuple):
    """How to run a module: with no IR, in PyTorch. It holds only constants, for torch.compile."""

    ir: str = ""
    settings: tuple[Setting, ...] = ()
    # The rest is for whole blocks.
    arguments: tuple[Any, ...] = ()
    results: tuple[str, ...] = ()
    recorded: tuple[Path, ...] = ()


def to_path(name: str) -> Path:
    return tuple(name.split(".")) if name else ()


def module_at(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def list_settings(root: nn.Module) -> tuple[Setting, ...]:
    return tuple(
        (to_path(path), name, value)
        for path, module in root.named_modules()
        for name, value in vars(module).items()
        if (name == "training" or name not in BOOKKEEPING)
        and isinstance(value, bool | int | float | str | None)
    )


def guard_settings(root: nn.Module, plan: Plan) -> None:
    """torch.compile traces again when something that it saw being read has changed."""
    if torch.compiler.is_dynamo_compiling():
        for path, name, value in plan.settings:
            if getattr(module_at(root, path), name) != value:
                raise RuntimeError(f"'{name}' changed while its module was being compiled")


def list_methods(cls: type) -> list[tuple[type, str, Any]]:
    """The functions that a class adds to nn.Module, each with the class that defines it."""
    return [
        (owner, name, value)
        for owner in cls.__mro__
        if owner not in nn.ModuleDict.__mro__
        for name, value in vars(owner).items()
        if inspect.isfunction(value) and not name.startswith("__")
    ]


def has_global_hooks() -> bool:
    """Whether there are hooks that every module is to run."""
    return bool(nn.modules.module._has_any_global_hook())


def own_children(module: nn.Module) -> dict[str, Any]:
    """Leaves out parametrizations, which only supply weights, and which adapters renew often."""
    return {name: child for name, child in module._modules.items() if name != "parametrizations"}


def _copy_entries(module: nn.Module, containers: tuple[str, ...] = ()) -> Any:
    state = vars(module)
    entries = {
        name: value
        for name, value in state.items()
        if name not in BOOKKEEPING and not isinstance(value, Tensor)
    }
    return (entries | {name: state[name].copy() for name in containers}).items()


class Memo:
    """A module's plans, and the state that they were made for.

    Every call compares that state, so the comparison is left to dictionaries. Nothing here refers
    to the module itself, as a cycle would keep its weights alive.
    """

    def __init__(self, root: nn.Module | None = None) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self._size = None if root is None else len(vars(root) | {MEMO: self})
        if root is None:
            return
        self._entries = _copy_entries(root)
        self._gate = getattr(type(root), "_apply_gate", None)
        self._children = own_children(root)
        children = (child for child in self._children.values() if child is not None)
        self._modules = [part for child in children for part in child.modules()]
        self._parts = [
            (part, type(part), len(vars(part)), _copy_entries(part, (*HOOKS, "_modules")))
            for part in self._modules
        ]
        classes = {
            *map(type, self._modules),
            nn.utils.parametrize.type_before_parametrizations(root),
        }
        self._methods = [method for cls in classes for method in list_methods(cls)]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()  # A copy of the module makes its own plans.

    def describes(self, root: nn.Module) -> bool:
        state = vars(root)
        if len(state) != self._size or not self._entries <= state.items():
            return False
        for part, cls, size, entries in self._parts:
            state = vars(part)
            if type(part) is not cls or len(state) != size or not entries <= state.items():
                return False
        for owner, name, method in self._methods:
            if getattr(owner, name, None) is not method:
                return False
        if getattr(type(root), "_apply_gate", None) is not self._gate:
            return False
        return root._modules == self._children or own_children(root) == self._children

    def make_key(self, root: nn.Module) -> tuple[Hashable, ...]:
        """What changes back and forth: the mode, which comes first, hooks and kinds of tensors."""
        key: list[Any] = [False, has_global_hooks()]
        for module in (root, *self._modules):
            if module.training:
                key[0] = True
            for tensors in (module._parameters, module._buffers):
                for tensor in tensors.values():
                    if tensor is not None:
                        key += type(tensor), tensor.dtype, tensor.shape, tensor.is_cpu
        return tuple(key)


def recall(module: nn.Module, make: Callable[..., Plan], *options: Hashable) -> Plan:
    """Gives `make(module, training, *options)`, which is called again only after a change."""
    memo: Memo | None = vars(module).get(MEMO)
    if memo is None or not memo.describes(module):
        memo = vars(module)[MEMO] = Memo(module)
    key = memo.make_key(module) + options
    plan = memo.plans.get(key)
    if plan is None:
        try:
            plan = make(module, key[0], *options)
        except Refusal as refusal:
            plan = Plan()
            message = f"{type(module).__name__} is not compiled whole: {refusal}"
            warnings.warn(message, NotCompiledWarning, stacklevel=1)
        plan = memo.plans[key] = plan._replace(settings=list_settings(module))
    return plan
