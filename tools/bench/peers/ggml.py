"""ggml's CPU back end, on the graph that llama.cpp builds for an MoE block.

As in llama.cpp, the activations, the router and the biases are f32, and the weights are used where
they lie. ggml's repacking and AMX buffer types take neither bf16 nor f32 experts, so do not apply.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from bench.peers import Settings
from bench.peers.weights import Array, Weights, aligned_copy, aligned_empty

Tensor = int
TYPES = {np.dtype(np.float32): 0, np.dtype(ml_dtypes.bfloat16): 30}
# For the descriptions of tensors and graphs; their data lies elsewhere.
CONTEXT_BYTES = 64 << 20
SMALLEST_WEIGHT_SUM = 2.0**-14


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


P = c_void_p
# The result, then the parameters.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "add": (P, P, P, P),
    "add_id": (P, P, P, P, P),
    "argsort_top_k": (P, P, P, c_int),
    "backend_cpu_buffer_from_ptr": (P, P, c_size_t),
    "backend_cpu_buffer_type": (P,),
    "backend_cpu_init": (P,),
    "backend_cpu_set_n_threads": (None, P, c_int),
    "backend_graph_compute": (c_int, P, P),
    "backend_tensor_alloc": (c_int, P, P, P),
    "backend_tensor_get": (None, P, P, c_size_t, c_size_t),
    "build_forward_expand": (None, P, P),
    "clamp": (P, P, P, c_float, c_float),
    "div": (P, P, P, P),
    "gallocr_alloc_graph": (c_bool, P, P),
    "gallocr_new": (P, P),
    "get_rows": (P, P, P, P),
    "init": (P, InitParams),
    "mul": (P, P, P, P),
    "mul_mat": (P, P, P, P),
    "mul_mat_id": (P, P, P, P, P),
    "nelements": (c_int64, P),
    "new_graph": (P, P),
    "new_tensor": (P, P, c_int, c_int, POINTER(c_int64)),
    "reshape_2d": (P, P, P, c_int64, c_int64),
    "reshape_3d": (P, P, P, c_int64, c_int64, c_int64),
    "set_output": (None, P),
    "soft_max": (P, P, P),
    "sum_rows": (P, P, P),
    "swiglu_oai": (P, P, P, P, c_float, c_float),
    "swiglu_split": (P, P, P, P),
    "version": (c_char_p,),
    "view_2d": (P, P, P, c_int64, c_int64, c_size_t, c_size_t),
}


def _load(folder: Path) -> Any:
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    functions = {
        name: ctypes.CFUNCTYPE(*prototype)((f"ggml_{name}", library))
        for name, prototype in PROTOTYPES.items()
    }
    return SimpleNamespace(**functions)


class GgmlPeer:
    """Nothing is freed: the process ends with the peer."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        self._ggml = ggml = _load(Path(settings.ggml_libraries))
        self.versions = {"ggml": ggml.version().decode()}
        self._model = weights.model
        self._arrays: list[Array] = []
        self._x: Array = np.empty(0)
        self._backend = ggml.backend_cpu_init()
        ggml.backend_cpu_set_n_threads(self._backend, settings.threads)
        self._context = ggml.init(InitParams(CONTEXT_BYTES, None, True))
        self._allocator = ggml.gallocr_new(ggml.backend_cpu_buffer_type())

        self._matrices = {"router": self._wrap_as_f32(weights.router)}
        self._biases = {}
        for name in ("gate", "up", "down"):
            self._matrices[name] = self._wrap(weights.stack(getattr(weights, name)))
        if weights.model.has_biases:
            for name in self._matrices:
                self._biases[name] = self._wrap_as_f32(getattr(weights, f"{name}_bias"))

    def bind(self, x: Array) -> Callable[[], Any]:
        # llama.cpp too keeps its graph for as long as the token count stays the same.
        if len(x) != len(self._x):
            self._x = aligned_empty(x.shape, np.float32)
            self._graph, self._y = self._build_graph(self._wrap(self._x), len(x))
        self._x[...] = x

        def call() -> Tensor:
            if status := self._ggml.backend_graph_compute(self._backend, self._graph):
                raise RuntimeError(f"ggml failed with status {status}")
            return self._y

        return call

    def to_numpy(self, result: Any) -> Array:
        y = np.empty(self._ggml.nelements(result), np.float32)
        self._ggml.backend_tensor_get(result, y.ctypes.data, 0, y.nbytes)
        return y.reshape(-1, self._model.hidden)

    def _build_graph(self, x: Tensor, tokens: int) -> tuple[int, Tensor]:
        ggml = self._ggml
        graph = ggml.new_graph(self._context)
        ids, routing_weights = self._route(x, tokens)
        ggml.build_forward_expand(graph, routing_weights)
        y = self._combine(self._experts(x, ids, tokens), routing_weights, tokens)
        ggml.set_output(y)
        ggml.build_forward_expand(graph, y)
        if not ggml.gallocr_alloc_graph(self._allocator, graph):
            raise MemoryError("ggml could not allocate the graph")
        return graph, y

    def _route(self, x: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        ggml, context, model = self._ggml, self._context, self._model
        softmax_comes_last = model.model_type == "gpt_oss"
        scores = ggml.mul_mat(context, self._matrices["router"], x)
        if self._biases:
            scores = ggml.add(context, scores, self._biases["router"])
        if not softmax_comes_last:
            scores = ggml.soft_max(context, scores)
        ids = ggml.argsort_top_k(context, scores, model.top_k)
        scores = ggml.reshape_3d(context, scores, 1, model.experts, tokens)
        chosen = ggml.reshape_2d(context, ggml.get_rows(context, scores, ids), model.top_k, tokens)
        if softmax_comes_last:
            chosen = ggml.soft_max(context, chosen)
        else:
            total = ggml.clamp(context, ggml.sum_rows(context, chosen), SMALLEST_WEIGHT_SUM, np.inf)
            chosen = ggml.div(context, chosen, total)
        return ids, ggml.reshape_3d(context, chosen, 1, model.top_k, tokens)

    def _experts(self, x: Tensor, ids: Tensor, tokens: int) -> Tensor:
        ggml, context, model = self._ggml, self._context, self._model

        def project(name: str, rows: Tensor) -> Tensor:
            product: Tensor = ggml.mul_mat_id(context, self._matrices[name], rows, ids)
            if self._biases:
                product = ggml.add_id(context, product, self._biases[name], ids)
            return product

        rows = ggml.reshape_3d(context, x, model.hidden, 1, tokens)
        gate, up = project("gate", rows), project("up", rows)
        if model.model_type == "gpt_oss":
            activation = model.activation
            hidden = ggml.swiglu_oai(context, gate, up, activation.alpha, activation.limit)
        else:
            hidden = ggml.swiglu_split(context, gate, up)
        return project("down", hidden)

    def _combine(self, rows: Tensor, routing_weights: Tensor, tokens: int) -> Tensor:
        ggml, context, model = self._ggml, self._context, self._model
        weighted = ggml.mul(context, rows, routing_weights)
        row_bytes = 4 * model.hidden
        token_bytes = model.top_k * row_bytes
        slots: list[Tensor] = [
            ggml.view_2d(context, weighted, model.hidden, tokens, token_bytes, slot * row_bytes)
            for slot in range(model.top_k)
        ]
        total = slots[0]
        for slot in slots[1:]:
            total = ggml.add(context, total, slot)
        return total

    def _wrap(self, array: Array) -> Tensor:
        """A tensor on the array's own memory. ggml lists dimensions from the innermost."""
        ggml, address = self._ggml, array.ctypes.data
        self._arrays.append(array)
        shape = (c_int64 * array.ndim)(*reversed(array.shape))
        tensor: Tensor = ggml.new_tensor(self._context, TYPES[array.dtype], array.ndim, shape)
        buffer = ggml.backend_cpu_buffer_from_ptr(address, array.nbytes)
        ggml.backend_tensor_alloc(buffer, tensor, address)
        return tensor

    def _wrap_as_f32(self, array: Array) -> Tensor:
        return self._wrap(aligned_copy(array, np.float32))
