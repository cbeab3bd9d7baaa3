"""A network as an ONNX graph."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from bpnet._config import __version__
from bpnet._layers import ActivationLayer
from bpnet._network import ActivationNetwork

_OPSET = 17
_IR_VERSION = 8  # the one that came with that opset, so that runtimes of its time read it
_PLAIN = {"identity": "Identity", "relu": "Relu", "exponential": "Exp", "softmax": "Softmax"}
_STEEP = {"sigmoid": "Sigmoid", "tanh": "Tanh"}


class _Graph:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.element = helper.np_dtype_to_tensor_dtype(dtype)
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, value: Any, dtype: type | None = None) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, dtype or self.dtype), name))
        return name

    def apply(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def rescale(self, x: str, *steps: tuple[str, Any]) -> str:
        """Scale in float64, as the kernels do, so that a large mean costs no digits."""
        x = self.apply("Cast", x, to=TensorProto.DOUBLE)
        for operator, values in steps:
            x = self.apply(operator, x, self.constant(values, np.float64))
        return self.apply("Cast", x, to=self.element)


def _activate(graph: _Graph, layer: ActivationLayer, z: str) -> str:
    function: Any = layer.activation_function
    kernel, parameter = function._kernel, function._parameter
    if kernel in _PLAIN:
        return graph.apply(_PLAIN[kernel], z)
    if kernel in _STEEP:
        steep = z if parameter == 1 else graph.apply("Mul", z, graph.constant(parameter))
        return graph.apply(_STEEP[kernel], steep)
    if kernel == "maxout":
        shape = graph.constant([0, layer._plan.neurons, function.pieces], np.int64)
        return graph.apply("ReduceMax", graph.apply("Reshape", z, shape), axes=[2], keepdims=0)
    negative = graph.apply("Less", z, graph.constant(0))
    if kernel == "step":
        return graph.apply("Where", negative, graph.constant(parameter), graph.constant(1))
    # ONNX Runtime has no LeakyRelu or PRelu in float64.
    slopes = graph.constant(layer.slopes if kernel == "prelu" else parameter)
    return graph.apply("Where", negative, graph.apply("Mul", z, slopes), z)


def onnx_model(network: ActivationNetwork) -> ModelProto:
    graph, x = _Graph(network.dtype), "input"
    if scaling := network.input_scaling:
        x = graph.rescale(x, ("Sub", scaling.mean), ("Div", scaling.scale))
    for layer in network.layers:
        weights, thresholds = graph.constant(layer.weights.T), graph.constant(layer.thresholds)
        x = _activate(graph, layer, graph.apply("Gemm", x, weights, thresholds))
    if scaling := network.output_scaling:
        graph.rescale(x, ("Mul", scaling.scale), ("Add", scaling.mean))
    graph.nodes[-1].output[0] = "output"
    inputs, outputs = (
        [helper.make_tensor_value_info(name, graph.element, ["rows", width])]
        for name, width in (("input", network.inputs_count), ("output", network.outputs_count))
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "network", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="bpnet",
        producer_version=__version__,
    )
    if network.input_names:
        helper.set_model_props(model, {"input_names": json.dumps(network.input_names)})
    return model
