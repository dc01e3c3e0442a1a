"""Puts a function together op by op. The compiler checks each op, and gives its types."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ._errors import CompileError
from ._ir import Module, parse


@dataclass(frozen=True)
class Value:
    """A tensor, or a scalar if `shape` is None. In a string it stands for its name."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        if self.shape is None:
            return self.dtype
        sizes = "".join(f"{'?' if size is None else size}x" for size in self.shape)
        return f"tensor<{sizes}{self.dtype}>"


def _make_value(name: str, type: str) -> Value:
    tensor = re.fullmatch(r"tensor<((?:(?:\d+|\?)x)*)(\w+)>", type)
    if not tensor:
        return Value(name, type, None)
    sizes = tensor[1].split("x")[:-1]
    return Value(name, tensor[2], tuple(None if size == "?" else int(size) for size in sizes))


def _quote(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _declare(value: Value, name: str) -> str:
    return f"{value.type} {{moe.name = {_quote(name)}}}"


class Builder:
    """Builds a module with one function."""

    def __init__(self, name: str = "layer") -> None:
        self._name = name
        self._arguments: list[str] = []
        self._lines: list[str] = []

    def argument(self, name: str, dtype: str, shape: Sequence[int | None]) -> Value:
        """A first size of None is decided by each call."""
        value = Value(f"%argument{len(self._arguments)}", dtype, tuple(shape))
        self._arguments.append(f"{value}: {_declare(value, name)}")
        return value

    def ops(self, text: str) -> tuple[Value, ...]:
        """Appends an op, in MLIR's syntax but without its results, and gives those."""
        lines = self._parse([*self._lines, text], {}).format(generic=True).splitlines()
        end = max(number for number, line in enumerate(lines) if '"func.return"' in line)
        types = re.findall(r"[^(), ]+", lines[end - 1].rpartition(" -> ")[2])
        results = [_make_value(f"%op{len(self._lines)}.{i}", type) for i, type in enumerate(types)]
        self._lines.append(f"{', '.join(map(str, results))} = {text}" if results else text)
        return tuple(results)

    def op(self, text: str) -> Value:
        """As `ops`, for an op with one result."""
        results = self.ops(text)
        if len(results) != 1:
            self._lines.pop()
            raise CompileError(f"'{text}' has {len(results)} results; use `ops` for it")
        return results[0]

    def finish(self, /, **results: Value) -> Module:
        return self._parse(self._lines, results)

    def _parse(self, lines: Sequence[str], results: dict[str, Value]) -> Module:
        declared = ", ".join(_declare(value, name) for name, value in results.items())
        names = ", ".join(value.name for value in results.values())
        types = ", ".join(value.type for value in results.values())
        head = f"func.func @{_quote(self._name)}({', '.join(self._arguments)}) -> ({declared}) {{"
        tail = f"return {names} : {types}" if results else "return"
        return parse("\n".join([head, *lines, tail, "}"]))
