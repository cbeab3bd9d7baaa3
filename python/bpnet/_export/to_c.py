"""A network as a C99 header."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from bpnet._layers import ActivationLayer
from bpnet._network import ActivationNetwork
from bpnet._types import Array

# Each neuron's output from its sum z. {p} is the kernel's parameter, and {f} the type's suffix.
_FORMULAS = {
    "identity": "z",
    "sigmoid": "1 / (1 + exp{f}(-{p} * z))",
    "tanh": "tanh{f}({p} * z)",
    "exponential": "exp{f}(z)",
    "relu": "z < 0 ? 0 : z",
    "leaky_relu": "z < 0 ? {p} * z : z",
    "prelu": "z < 0 ? {slopes}[j] * z : z",
    "step": "z < 0 ? {p} : 1",
    "maxout": "j % {pieces} == 0 || z > {y}[j / {pieces}] ? z : {y}[j / {pieces}]",
    "softmax": "z",
}
_LAYER = """\
    {real} {y}[{neurons}] = {{0}};
    for (long j = 0; j < {sums}; j++) {{
        {real} z = {thresholds}[j];
        for (long i = 0; i < {inputs}; i++) z += {weights}[j * {inputs} + i] * {x}[i];
        {y}[{neuron}] = {formula};
    }}
"""
_SOFTMAX = """\
    {{
        {real} largest = {y}[0], total = 0;
        for (long j = 0; j < {neurons}; j++) largest = fmax{f}(largest, {y}[j]);
        for (long j = 0; j < {neurons}; j++) total += {y}[j] = exp{f}({y}[j] - largest);
        for (long j = 0; j < {neurons}; j++) {y}[j] /= total;
    }}
"""
_HEADER = """\
/* A {shape} network, exported by bpnet. Link with -lm. */
#ifndef BPNET_{name}_H
#define BPNET_{name}_H

#include <math.h>

{macros}

{tables}
static inline void {name}_compute(const {real} *input, {real} *output)
{{
    {real} layer0[{inputs}];
    for (long i = 0; i < {inputs}; i++) layer0[i] = {scaled_input};
{layers}\
    for (long j = 0; j < {outputs}; j++) output[j] = {scaled_output};
}}

#endif
"""
_VALUES_IN_A_LINE = 4


def _literal(value: np.floating[Any]) -> str:
    """The shortest digits that read back exactly; NumPy's are the same in every locale."""
    text = np.format_float_scientific(value, trim="0")
    return f"{text}f" if value.dtype == np.float32 else text


def _string(text: str) -> str:
    """Quote text so that it stays text: no quote, backslash, trigraph or line break survives."""
    safe = re.compile(rb"[A-Za-z0-9 _.,:;()\[\]%+=<>-]")
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if safe.match(bytes([b])) else f"\\{b:03o}" for b in data) + '"'


class _Writer:
    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self.name = name
        self.dtype = dtype
        self.real = "float" if dtype == np.float32 else "double"
        self.tables: list[str] = []

    def table(self, suffix: str, values: Array) -> str:
        name, real = f"{self.name}_{suffix}", "float" if values.dtype == np.float32 else "double"
        literals = [f"{_literal(value)}," for value in values.flat]
        starts = range(0, len(literals), _VALUES_IN_A_LINE)
        lines = "".join(f"    {' '.join(literals[i : i + _VALUES_IN_A_LINE])}\n" for i in starts)
        self.tables.append(f"static const {real} {name}[{values.size}] = {{\n{lines}}};\n")
        return name

    def layer(self, number: int, layer: ActivationLayer) -> str:
        function: Any = layer.activation_function
        plan, kernel = layer._plan, function._kernel
        pieces = plan.sums // plan.neurons
        words = plan._asdict() | {
            "real": self.real,
            "f": "f" if self.real == "float" else "",
            "p": _literal(self.dtype.type(function._parameter)),
            "x": f"layer{number - 1}",
            "y": f"layer{number}",
            "pieces": pieces,
            "neuron": "j" if pieces == 1 else f"j / {pieces}",
            "weights": self.table(f"weights{number}", layer.weights),
            "thresholds": self.table(f"thresholds{number}", layer.thresholds),
            "slopes": kernel == "prelu" and self.table(f"slopes{number}", layer.slopes),
        }
        code = _LAYER.format(formula=_FORMULAS[kernel].format(**words), **words)
        return code + _SOFTMAX.format(**words) if kernel == "softmax" else code


def c_header(network: ActivationNetwork, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"name must be a C identifier, got {name!r}")
    writer = _Writer(name, network.dtype)
    macros: dict[str, object] = {"INPUTS": network.inputs_count, "OUTPUTS": network.outputs_count}
    if network.input_names:
        macros["INPUT_NAMES"] = "{" + ", ".join(map(_string, network.input_names)) + "}"
    scaled_input, scaled_output = "input[i]", f"layer{len(network.layers)}[j]"
    if scaling := network.input_scaling:
        mean, scale = map(writer.table, ("input_mean", "input_scale"), scaling)
        scaled_input = f"({writer.real})(({scaled_input} - {mean}[i]) / {scale}[i])"
    if scaling := network.output_scaling:
        mean, scale = map(writer.table, ("output_mean", "output_scale"), scaling)
        scaled_output = f"({writer.real})({scaled_output} * {scale}[j] + {mean}[j])"
    layers = "".join(writer.layer(number, each) for number, each in enumerate(network.layers, 1))
    return _HEADER.format(
        shape="-".join(map(str, network._sizes)),
        name=name,
        macros="\n".join(f"#define {name.upper()}_{key} {value}" for key, value in macros.items()),
        tables="\n".join(writer.tables),
        real=writer.real,
        inputs=network.inputs_count,
        outputs=network.outputs_count,
        scaled_input=scaled_input,
        scaled_output=scaled_output,
        layers=layers,
    )
