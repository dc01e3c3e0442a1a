"""Runs one expert's `forward` on the rows of all experts, while it is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from .. import UnsupportedError, functional

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)
_TRANSPOSES = ("t", "T", "mT")
_SIZES = ("shape", "size", "dim", "ndim", "numel", "is_meta")
_ELEMENTWISE = (
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg", "abs", "pow"),
    *("div", "rdiv", "truediv", "rtruediv", "itruediv", "exp", "sigmoid", "tanh", "softplus"),
    *("where", "maximum", "minimum", "addcmul", "lerp", "float", "to", "type_as"),
)


def add_bias(result: Any) -> Tensor:
    """An expert returns its output, or as in Megatron its output and a bias still to be added."""
    output, bias = result if isinstance(result, (tuple, list)) else (result, None)
    return output if bias is None else output + bias


def _get_name(function: Any) -> str:
    name: str = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name == "__get__" else name


class _Grouping(TorchFunctionMode):
    """Turns each product with a parameter into a grouped one, with that parameter's stack."""

    def __init__(self, stacks: dict[Tensor, Tensor], rows: Tensor, counts: Tensor) -> None:
        super().__init__()
        self.stacks, self.rows, self.counts = stacks, rows, counts
        self.transposed: dict[Tensor, Tensor] = {}
        # The operands of each product that has no bias yet, and its version when it was made.
        self.products: dict[Tensor, tuple[Tensor, Tensor, bool, int]] = {}

    def is_parameter(self, value: Any) -> bool:
        return isinstance(value, Tensor) and (value in self.stacks or value in self.transposed)

    def multiply(self, rows: Tensor, weight: Tensor, in_out: bool, bias: Any = None) -> Tensor:
        stack = self.stacks[self.transposed.get(weight, weight)]
        layout = "in_out" if in_out != (weight in self.transposed) else "out_in"
        biases = None if bias is None else self.stacks[bias]
        product = functional.expert_matmul(rows, stack, self.counts, biases, layout=layout)
        if bias is None:
            self.products[product] = (rows, weight, in_out, product._version + rows._version)
        return product

    def is_matrix(self, value: Any) -> bool:
        return self.is_parameter(value) and value.dim() == 2

    def is_vector(self, value: Any) -> bool:
        return self.is_parameter(value) and value.dim() == 1

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        fits = self.is_matrix(weight) and (bias is None or self.is_vector(bias))
        if not fits or self.is_parameter(input):
            return None
        return self.multiply(input, weight, False, bias)

    def add_to_product(self, product: Any, bias: Any) -> Tensor | None:
        if not self.is_vector(bias) or product not in self.products:
            return None
        rows, weight, in_out, version = self.products[product]
        if product._version + rows._version != version or len(bias) != product.shape[1]:
            return None
        return self.multiply(rows, weight, in_out, bias)

    def spread(self, value: Any) -> Any:
        """Gives each row its expert's value of a vector or a scalar, as a product with ones."""
        if not self.is_parameter(value):
            return value
        if value.dim() > 1:
            raise UnsupportedError("a matrix is used other than in a product with the rows")
        stack = self.stacks[value]
        ones = torch.ones_like(self.rows[:, :1], dtype=stack.dtype)
        return functional.expert_matmul(ones, stack.reshape(len(stack), -1, 1), self.counts)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(map(self.is_parameter, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        name, result = _get_name(func), None
        if name in _SIZES:
            return func(*args, **kwargs)
        if name in ("dtype", "device"):
            return getattr(self.stacks[self.transposed.get(args[0], args[0])], name)
        if func is F.linear:
            result = self.linear(*args, **kwargs)
        elif name == "addmm" and not kwargs and not self.is_parameter(args[1]):
            bias, rows, weight = args
            if self.is_vector(bias) and self.is_matrix(weight):
                result = self.multiply(rows, weight, True, bias)
        elif name == "prelu" and not kwargs:
            result = torch.where(args[0] > 0, args[0], args[0] * self.spread(args[1]))
        elif name in _TRANSPOSES and args[0] in self.stacks and self.is_matrix(args[0]):
            with _disable_current_modes():
                result = args[0].t()
            self.transposed[result] = args[0]
        elif func in _MATMULS and not kwargs and not self.is_parameter(args[0]):
            result = self.multiply(args[0], args[1], True) if self.is_matrix(args[1]) else None
        elif func in _SUMS and not kwargs:
            result = self.add_to_product(*sorted(args, key=self.is_parameter))
        if result is None and name.strip("_") in _ELEMENTWISE:
            args, kwargs = tree_map(self.spread, (args, kwargs))
            result = func(*args, **kwargs)
        if result is None:
            raise UnsupportedError(
                f"'{name}' takes a parameter, but is neither linear nor elementwise"
            )
        return result


def apply_grouped(
    expert: nn.Module, rows: Tensor, counts: Tensor, stacks: Sequence[Tensor]
) -> Tensor:
    """`stacks` holds, for each of the expert's parameters, that parameter of every expert."""
    with _Grouping(dict(zip(expert.parameters(), stacks, strict=True)), rows, counts):
        return add_bias(expert(rows))
