"""Remembers how a module is run, until anything that it depends on changes."""

import inspect
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MEMO = "_moe_mlir_memo"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Path = tuple[str, ...]
Setting = tuple[Path, str, bool | int | float | str | None]


class NotCompiledWarning(UserWarning):
    """A block, or a part of one, runs in PyTorch."""


class Refusal(Exception):
    """Says why a module cannot be compiled."""


class Plan(NamedTuple):
    """How to run a module. It holds only constants, for the sake of torch.compile."""

    ir: str = ""
    refusal: str = ""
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
        if not name.startswith("_") and isinstance(value, bool | int | float | str | None)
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


def own_children(module: nn.Module) -> dict[str, Any]:
    """Leaves out parametrizations, which only supply weights, and which adapters renew often."""
    return {name: child for name, child in module._modules.items() if name != "parametrizations"}


def _copy_entries(module: nn.Module, containers: tuple[str, ...] = ()) -> Any:
    state = vars(module)
    entries = {
        name: value
        for name, value in state.items()
        if not name.startswith("_") and name != "training" and not isinstance(value, Tensor)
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
        self._parts = [
            (part, type(part), len(vars(part)), _copy_entries(part, (*HOOKS, "_modules")))
            for child in self._children.values()
            if child is not None
            for part in child.modules()
        ]
        classes = {cls for _, cls, _, _ in self._parts} | {_unparametrized(root)}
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
        return (
            getattr(type(root), "_apply_gate", None) is self._gate
            and own_children(root) == self._children
            and all(vars(owner).get(name) is method for owner, name, method in self._methods)
        )

    def is_training(self, root: nn.Module) -> bool:
        return root.training or any(part.training for part, _, _, _ in self._parts)


def _unparametrized(module: nn.Module) -> type:
    return nn.utils.parametrize.type_before_parametrizations(module)


def get_memo(module: nn.Module) -> Memo:
    memo: Memo | None = vars(module).get(MEMO)
    if memo is None or not memo.describes(module):
        memo = vars(module)[MEMO] = Memo(module)
    return memo


def recall(module: nn.Module, key: Hashable, make: Callable[[bool], Plan], fallback: str) -> Plan:
    """Gives the module's plan for `key`. `make` is told whether the module is training."""
    memo = get_memo(module)
    training = memo.is_training(module)
    plan = memo.plans.get((training, key))
    if plan is None:
        try:
            plan = make(training)
        except Refusal as refusal:
            plan = Plan(refusal=str(refusal))
            message = f"{type(module).__name__} {fallback}: {refusal}"
            warnings.warn(message, NotCompiledWarning, stacklevel=1)
        plan = memo.plans[training, key] = plan._replace(settings=list_settings(module))
    return plan
