"""A network as an ONNX graph."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from bpnet._basics.version import __version__
from bpnet._model.state import ModelState

_OPSET = 17
_IR_VERSION = 8  # the one that came with that opset, so that runtimes of its time read it


class _Graph:
    """The nodes so far. For an activation, it also stands for the layer that is being added."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.element = helper.np_dtype_to_tensor_dtype(dtype)
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.neurons = 0
        self.vectors: Mapping[str, str] = {}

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


def onnx_model(state: ModelState) -> ModelProto:
    schema, parameters = state.schema, state.parameters
    graph, x = _Graph(schema.dtype), "input"
    if scaling := schema.input_scaling:
        x = graph.rescale(x, ("Sub", scaling.mean), ("Div", scaling.scale))
    for plan in state.layout.plans:
        weights, thresholds = plan.weights(parameters).T, plan.thresholds(parameters)
        z = graph.apply("Gemm", x, graph.constant(weights), graph.constant(thresholds))
        graph.neurons = plan.neurons
        graph.vectors = {name: graph.constant(v) for name, v in plan.vectors(parameters).items()}
        x = plan.activation.to_onnx(graph, z)
    if scaling := schema.output_scaling:
        graph.rescale(x, ("Mul", scaling.scale), ("Add", scaling.mean))
    graph.nodes[-1].output[0] = "output"
    inputs, outputs = (
        [helper.make_tensor_value_info(name, graph.element, ["rows", width])]
        for name, width in (("input", schema.inputs_count), ("output", schema.outputs_count))
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "network", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="bpnet",
        producer_version=__version__,
    )
    if schema.input_names:
        helper.set_model_props(model, {"input_names": json.dumps(schema.input_names)})
    return model
