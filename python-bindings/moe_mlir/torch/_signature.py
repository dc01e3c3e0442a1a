"""Reads and rewrites the arguments of the one public function of some IR."""

import re
from collections.abc import Collection
from typing import NamedTuple

import torch

from .. import Module
from ._ir import DTYPES

_HEADER = re.compile(r"^ *func\.func @[^(]+\((.*?)\) -> .*\n", re.MULTILINE)
_ARGUMENT = re.compile(r"(%\w+): tensor<((?:[\d?]+x)*)(\w+)>([^%]*)")


class Declared(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype | None
    #: The axis that tensor parallelism has cut.
    tensor_axis: int | None


class Signature:
    def __init__(self, module: Module) -> None:
        self.ir = str(module)
        headers = list(_HEADER.finditer(self.ir))
        if len(headers) != 1:
            raise ValueError(f"expected one public function with results, but got {len(headers)}")
        self._header = headers[0]
        self._matches = list(_ARGUMENT.finditer(self.ir, *self._header.span(1)))
        self.arguments = []
        for position, match in enumerate(self._matches):
            _, sizes, element, attributes = match.groups()
            name = re.search(r'moe\.name = "([^"]*)"', attributes)
            axis = re.search(r"tensor_axis = (\d+)", attributes)
            self.arguments.append(
                Declared(
                    name[1] if name else f"arg{position}",
                    tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1]),
                    DTYPES.get(element),
                    int(axis[1]) if axis else None,
                )
            )

    def transpose(self, positions: Collection[int]) -> str:
        """IR that takes those arguments with their last two axes swapped."""
        header, body = self.ir[: self._header.end()], self.ir[self._header.end() :]
        for position in sorted(positions, reverse=True):
            match, shape = self._matches[position], self.arguments[position].shape
            name, sizes, element, _ = match.groups()
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            plain = f"tensor<{sizes}{element}>"
            stored = f"tensor<{''.join(f'{shape[axis]}x' for axis in order)}{element}>"
            header = f"{header[: match.start()]}{name}_stored: {stored}{header[match.start(4) :]}"
            body = (
                f"{name}_init = tensor.empty() : {plain}\n"
                f"{name} = linalg.transpose ins({name}_stored : {stored}) "
                f"outs({name}_init : {plain}) permutation = {order}\n{body}"
            )
        return header + body
