"""ONNX Runtime: the router's projection, then the com.microsoft.MoE op."""

from collections.abc import Callable
from typing import Any

import onnxruntime
from onnx import TensorProto, helper

from bench.cases import Model
from bench.peers import Settings
from bench.peers.interface import Unsupported
from bench.peers.weights import Array, Weights, aligned_empty

DOMAIN = "com.microsoft"


def _initializers(weights: Weights) -> dict[str, Array]:
    # The CPU kernel takes gate and up only interleaved.
    arrays = {
        "router": weights.router,
        "gate_up": weights.stack(weights.interleaved_gate_up),
        "down": weights.stack(weights.down),
    }
    if weights.model.has_biases:
        arrays["router_bias"] = weights.router_bias
        arrays["gate_up_bias"] = weights.stack(weights.interleaved_gate_up_bias)
        arrays["down_bias"] = weights.down_bias
    return arrays


def _external(name: str, array: Array) -> Any:
    """A tensor whose data the session is given later, since a protobuf holds only 2 GB."""
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="in-memory")
    return tensor


def _graph(model: Model, initializers: dict[str, Array]) -> Any:
    def optional(name: str) -> str:
        return name if name in initializers else ""

    def tokens(name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", model.hidden])

    router = helper.make_node("Gemm", ["x", "router", optional("router_bias")], ["z"], transB=1)
    experts = helper.make_node(
        "MoE",
        ["x", "z", "gate_up", optional("gate_up_bias"), "down", optional("down_bias")],
        ["y"],
        domain=DOMAIN,
        k=model.top_k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        swiglu_limit=float(model.activation.limit),
        activation_alpha=float(model.activation.alpha),
        activation_beta=float(model.activation.offset),
    )
    tensors = [_external(name, array) for name, array in initializers.items()]
    return helper.make_graph([router, experts], "layer", [tokens("x")], [tokens("y")], tensors)


class OnnxRuntimePeer:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.versions = {"onnxruntime": onnxruntime.__version__}
        if weights.layer.dtype != "f32":
            raise Unsupported("the MoE op's CPU kernel takes only f32")
        arrays = _initializers(weights)
        model = helper.make_model(
            _graph(weights.model, arrays),
            ir_version=10,
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)],
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings.threads
        # The session may go on reading these.
        self._values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in arrays.values()]
        options.add_external_initializers(list(arrays), self._values)
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def bind(self, x: Array) -> Callable[[], Any]:
        y = aligned_empty(x.shape, x.dtype)
        binding = self._session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)

        def call() -> Array:
            self._session.run_with_iobinding(binding)
            return y

        return call

    def to_numpy(self, result: Any) -> Array:
        return result
