"""The base of the layers that own compiled functions."""

from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations


def has_hooks(module: nn.Module) -> bool:
    """A compiled function that stands for the module would not call them."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def is_only_a_matrix(linear: nn.Module) -> bool:
    """Whether the module is a product with its `weight`, with no bias or adapter."""
    return type_before_parametrizations(linear) is nn.Linear and linear.bias is None


class CompiledLayer(nn.Module):
    """Copies and pickles leave the functions behind, and describe their own."""

    _functions: Any = None

    def _describe(self) -> Any:
        raise NotImplementedError

    def _count_ranks(self) -> int:
        raise NotImplementedError

    def _forget_functions(self) -> None:
        # torch.compile wants them made beforehand. But several ranks may have to form a group,
        # which waits for the first call: only there are they all sure to be present.
        self._functions = self._describe() if self._count_ranks() == 1 else None

    def _get_functions(self) -> Any:
        if self._functions is None:
            self._functions = self._describe()
        return self._functions

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_functions": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_functions()
