"""Compiles Mixture-of-Experts layers, and runs them on DLPack tensors."""

from . import _libraries  # noqa: F401

# isort: split
from ._builder import Builder, Value
from ._communicator import Communicator
from ._compile import clear_memory_cache, compile
from ._compiled import CompiledModule, Grid, load
from ._errors import (
    ArgumentError,
    CommunicationError,
    CompileError,
    DataFaultError,
    DeviceError,
    Error,
    InvalidModuleError,
    OutOfMemoryError,
    ReceiveBoundError,
    UnavailableError,
)
from ._function import Function, Placement, TensorInfo, release_workspace
from ._ir import Module, import_layer, parse
from ._runtime import Tensor, get_default_threads, view

__all__ = [
    "ArgumentError",
    "Builder",
    "CommunicationError",
    "Communicator",
    "CompileError",
    "CompiledModule",
    "DataFaultError",
    "DeviceError",
    "Error",
    "Function",
    "Grid",
    "InvalidModuleError",
    "Module",
    "OutOfMemoryError",
    "Placement",
    "ReceiveBoundError",
    "Tensor",
    "TensorInfo",
    "UnavailableError",
    "Value",
    "clear_memory_cache",
    "compile",
    "get_default_threads",
    "import_layer",
    "load",
    "parse",
    "release_workspace",
    "view",
]
