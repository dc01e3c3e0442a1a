"""Compiles IR for a device and a set of gradients, and runs it on PyTorch's tensors."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import CompiledModule, Function, compile
from ._ir import DTYPES
from ._ranks import get_communicator

SAVED, GRADIENT = "saved.", "grad."
# A CUDA graph may launch a module's kernels at any later time, so none is ever unloaded.
_cuda_modules: dict[tuple[str, str, torch.device], CompiledModule] = {}


def _compile(ir: str, passes: str, device: torch.device) -> CompiledModule:
    if device.type == "cpu":
        return compile(ir, "cpu", passes=passes)
    if device.type != "cuda":
        raise ValueError(f"tensors must be on the CPU or on CUDA, but they are on {device}")
    if (key := (ir, passes, device)) not in _cuda_modules:
        _cuda_modules[key] = compile(ir, "cuda", passes=passes, gpu=device.index)
    return _cuda_modules[key]


def check_faults(device: torch.device | int | str | None = None) -> None:
    """Waits for a GPU, and raises if a kernel there has met an id, slot or count out of range."""
    gpu = torch.empty(0, device="cuda" if device is None else device).device
    if gpu.type == "cuda":
        torch.cuda.synchronize(gpu)
    for (_, _, place), module in list(_cuda_modules.items()):
        if place == gpu:
            module.check_faults(gpu=gpu.index)


def get_device(tensors: Sequence[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise ValueError(f"tensors must be on one device, but got {sorted(map(str, devices))}")
    return devices.pop()


def make_readable(tensor: Tensor) -> Tensor:
    """Copies a tensor only if kernels cannot read it where it is."""
    if tensor.dtype is torch.bool:
        tensor = tensor.view(torch.int8)
    alignment = 16 if tensor.is_cuda else tensor.element_size()
    if tensor.is_contiguous() and not tensor.data_ptr() % alignment and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Program:
    """All that an operator needs to run a function. Graphs hold it as `text`."""

    class Options(NamedTuple):
        ir: str
        #: The arguments' names, if the IR gives them any.
        names: Sequence[str] = ()
        recompute: str = "elementwise"
        #: The pass that follows differentiation.
        pipeline: str = ""
        group: str = ""

    def __init__(self, text: str) -> None:
        self.text = text
        self.options = Program.Options(**json.loads(text))
        #: Whether it has an exchange with counts, which needs a bound on the rows received.
        self.is_ragged = bool(re.search(r"moe\.all_to_all (back )?%\S+, %", self.options.ir))
        self.gives_floats = bool(
            re.search(r"^ *(func\.)?return .*[<x]b?f\d+>", self.options.ir, re.M)
        )
        self._functions: dict[Any, list[Function]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Program.load, (self.text,)

    @staticmethod
    @lru_cache(maxsize=256)
    def load(text: str) -> "Program":
        return Program(text)

    @staticmethod
    def create(options: Options) -> "Program":
        return Program.load(json.dumps(options._asdict()))

    def get_functions(
        self, device: torch.device, wrt: tuple[int, ...] = (), defer_weights: bool = False
    ) -> list[Function]:
        """The function itself, or those of a step that gives the gradients of `wrt`."""
        key = (device, wrt, defer_weights)
        if (functions := self._functions.get(key)) is None:
            ir, names, recompute, pipeline, _ = self.options
            wanted = ",".join(names[i] if names else f"arg{i}" for i in wrt)
            differentiate = (
                f"moe-differentiate{{wrt={wanted} recompute={recompute} "
                f"defer-weights={int(defer_weights)}}}"
            )
            passes = ",".join(filter(None, [differentiate if wrt else "", pipeline]))
            module = _compile(ir, passes, device)
            functions = self._functions[key] = [module[name] for name in module.functions]
        return functions

    def count_receive_rows(self, function: Function, tensors: Sequence[Tensor]) -> int:
        """Collective. Room for all that exchanges could bring to this rank."""
        if not (self.is_ragged and self.options.group):
            return 0
        communicator = get_communicator(self.options.group, tensors[0].device)
        if communicator is None:
            return 0
        return function.receive_rows(*tensors, communicator=communicator)

    def run(
        self,
        function: Function,
        tensors: Sequence[Tensor],
        receive_rows: int | None = None,
        out: Sequence[Tensor | None] | None = None,
    ) -> list[Tensor]:
        first, group = tensors[0], self.options.group
        if receive_rows is None:
            receive_rows = self.count_receive_rows(function, tensors)
        if first.is_cuda and out is None:
            # CUDA graphs and record_stream know only the tensors that PyTorch made itself.
            shapes = function.result_shapes(*tensors, receive_rows=receive_rows)
            out = [
                first.new_empty(shape, dtype=DTYPES[info.dtype])
                for shape, info in zip(shapes, function.results, strict=True)
            ]
        return function.run(
            [make_readable(tensor) for tensor in tensors],
            out=out,
            communicator=get_communicator(group, first.device) if group else None,
            receive_rows=receive_rows,
        )


def count_own_results(forward: Function) -> int:
    return sum(not result.name.startswith(SAVED) for result in forward.results)


def name_tensors(
    forward: Function, arguments: Sequence[Tensor], results: Sequence[Tensor]
) -> dict[str, Tensor]:
    """What the later functions of a step can ask for of its first."""
    own = count_own_results(forward)
    infos = [*forward.arguments, *forward.results[own:]]
    return {info.name: t for info, t in zip(infos, [*arguments, *results[own:]], strict=True)}


def name_gradients(
    forward: Function, gradients: Sequence[Tensor | None], like: Sequence[tuple[Any, ...]]
) -> dict[str, Tensor]:
    """A missing gradient is zeros, with the shape, type and device that `like` has."""
    return {
        GRADIENT + info.name: torch.zeros(shape, dtype=dtype, device=device) if g is None else g
        for info, g, (shape, dtype, device) in zip(forward.results, gradients, like, strict=False)
        if dtype.is_floating_point
    }


class Step:
    """A training step outside autograd, for schedules that put the weights' gradients off.

    Gradients are given by the position of their argument. The arguments must stay unchanged until
    the step ends.
    """

    def __init__(
        self,
        program: Program,
        tensors: Sequence[Tensor],
        wrt: tuple[int, ...],
        transposed: Sequence[int],
    ) -> None:
        self._program, self._transposed = program, transposed
        self._forward, *self._later = program.get_functions(get_device(tensors), wrt, True)
        self._receive_rows = program.count_receive_rows(self._forward, tensors)
        results = program.run(self._forward, tensors, self._receive_rows)
        self._tensors = name_tensors(self._forward, tensors, results)
        self._has_run_backward = False
        self.results = tuple(results[: count_own_results(self._forward)])

    def backward(self, *gradients: Tensor | None) -> dict[int, Tensor]:
        """Takes each result's gradient or None, and gives those that are not put off."""
        if self._has_run_backward:
            raise RuntimeError("this step's backward pass has already run")
        if len(gradients) != len(self.results):
            raise TypeError(f"expected {len(self.results)} gradients, but got {len(gradients)}")
        like = [(result.shape, result.dtype, result.device) for result in self.results]
        detached = [None if gradient is None else gradient.detach() for gradient in gradients]
        self._tensors |= name_gradients(self._forward, detached, like)
        self._has_run_backward = True
        return self._run_next()

    def weight_gradients(self) -> dict[int, Tensor]:
        """Gives the gradients that `backward` did not."""
        if not self._has_run_backward:
            raise RuntimeError("the weights' gradients come after backward()")
        return self._run_next() if self._later else {}

    def _run_next(self) -> dict[int, Tensor]:
        function = self._later.pop(0)
        operands = [self._tensors[info.name] for info in function.arguments]
        results = self._program.run(function, operands, self._receive_rows)
        named = {info.name: t for info, t in zip(function.results, results, strict=True)}
        saved = {name: tensor for name, tensor in named.items() if name.startswith(SAVED)}
        self._tensors = self._tensors | saved if self._later else {}
        return {
            position: gradient.mT if position in self._transposed else gradient
            for position, info in enumerate(self._forward.arguments)
            if (gradient := named.get(GRADIENT + info.name)) is not None
        }
