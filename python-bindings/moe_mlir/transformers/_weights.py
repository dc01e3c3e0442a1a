"""Finds a module's tensors where they are, and stacks experts that a model keeps apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

DTYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
DEVICES = ("cpu", "cuda")
# Any other kind is quantised or sharded.
PLAIN_TYPES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)


def find_fault(name: str, tensor: Any) -> str:
    """Says why compiled code cannot read a weight, or else nothing."""
    if type(tensor) not in PLAIN_TYPES:
        return f"'{name}' is a {type(tensor).__name__}, so it is quantised or sharded"
    if tensor.dtype not in DTYPE_NAMES:
        return f"'{name}' is {tensor.dtype}, not float32, bfloat16 or float16"
    if tensor.device.type not in (*DEVICES, "meta"):
        return f"'{name}' is on {tensor.device.type}, not the CPU or a CUDA device"
    return ""


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Experts' weights push PyTorch's code out of the cache, so even an idle `to` is slow."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _are_adjacent(pieces: Sequence[Tensor]) -> bool:
    first = pieces[0]
    if first.is_meta or type(first) not in (Tensor, nn.Parameter):
        return False
    start, step = first.data_ptr(), first.nbytes
    room = first.untyped_storage().nbytes() - first.storage_offset() * first.itemsize
    return room >= step * len(pieces) and all(
        piece.data_ptr() == start + index * step and piece.is_contiguous()
        for index, piece in enumerate(pieces)
    )


def make_adjacent(pieces: Sequence[Tensor]) -> None:
    """Moves parameters into one block of memory. They stay the same objects, for optimisers."""
    first = pieces[0]
    alike = all(
        type(piece) is nn.Parameter
        and (piece.shape, piece.dtype, piece.device) == (first.shape, first.dtype, first.device)
        for piece in pieces
    )
    if alike and not first.is_meta and not _are_adjacent(pieces):
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            for piece, place in zip(pieces, torch.stack(list(pieces)), strict=True):
                piece.data = place


class _ViewAsStack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *pieces: Tensor) -> Tensor:
        context.save_for_backward(*pieces)
        first = pieces[0].detach()
        return first.as_strided((len(pieces), *first.shape), (first.numel(), *first.stride()))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        _ = context.saved_tensors  # Raises if one was changed after the forward pass.
        return tuple(gradient.unbind())


def stack(pieces: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, with no copy of adjacent pieces. A traced graph cannot see addresses."""
    if torch.compiler.is_compiling() or not _are_adjacent(pieces):
        return torch.stack(list(pieces))
    stacked: Tensor = _ViewAsStack.apply(*pieces)
    return stacked
