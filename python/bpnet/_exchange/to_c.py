"""A network as a C99 header."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from bpnet._basics.types import Array
from bpnet._kernels.layout import LayerPlan
from bpnet._model.state import ModelState

_LAYER = """\
    {real} {y}[{sums}];
    for (long j = 0; j < {sums}; j++) {{
        {real} sum = {thresholds}[j];
        for (long i = 0; i < {inputs}; i++) sum += {weights}[j * {inputs} + i] * {x}[i];
        {y}[j] = sum;
    }}
    {{
        {real} *const z = {y};
{activation}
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
    """The tables so far. For an activation, it also stands for the layer being written."""

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self.name = name
        self.dtype = dtype
        self.real = "float" if dtype == np.float32 else "double"
        self.suffix = "f" if dtype == np.float32 else ""
        self.tables: list[str] = []
        self.neurons = 0
        self.vectors: Mapping[str, str] = {}

    def number(self, value: float) -> str:
        return _literal(self.dtype.type(value))

    def table(self, suffix: str, values: Array) -> str:
        name, real = f"{self.name}_{suffix}", "float" if values.dtype == np.float32 else "double"
        literals = [f"{_literal(value)}," for value in values.flat]
        starts = range(0, len(literals), _VALUES_IN_A_LINE)
        lines = "".join(f"    {' '.join(literals[i : i + _VALUES_IN_A_LINE])}\n" for i in starts)
        self.tables.append(f"static const {real} {name}[{values.size}] = {{\n{lines}}};\n")
        return name

    def layer(self, number: int, plan: LayerPlan, parameters: Array) -> str:
        tables = {b.name: self.table(f"{b.name}{number}", b.view(parameters)) for b in plan.blocks}
        self.neurons, self.vectors = plan.neurons, tables
        return _LAYER.format(
            real=self.real,
            x=f"layer{number - 1}",
            y=f"layer{number}",
            inputs=plan.inputs,
            sums=plan.sums,
            activation=textwrap.indent(plan.activation.to_c(self), " " * 8),
            **tables,
        )


def c_header(state: ModelState, name: str) -> str:
    schema, plans = state.schema, state.layout.plans
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"name must be a C identifier, got {name!r}")
    writer = _Writer(name, schema.dtype)
    macros: dict[str, object] = {"INPUTS": schema.inputs_count, "OUTPUTS": schema.outputs_count}
    if schema.input_names:
        macros["INPUT_NAMES"] = "{" + ", ".join(map(_string, schema.input_names)) + "}"
    scaled_input, scaled_output = "input[i]", f"layer{len(plans)}[j]"
    if scaling := schema.input_scaling:
        mean, scale = map(writer.table, ("input_mean", "input_scale"), scaling)
        scaled_input = f"({writer.real})(({scaled_input} - {mean}[i]) / {scale}[i])"
    if scaling := schema.output_scaling:
        mean, scale = map(writer.table, ("output_mean", "output_scale"), scaling)
        scaled_output = f"({writer.real})({scaled_output} * {scale}[j] + {mean}[j])"
    layers = "".join(writer.layer(n, plan, state.parameters) for n, plan in enumerate(plans, 1))
    return _HEADER.format(
        shape="-".join(map(str, state.layout.sizes)),
        name=name,
        macros="\n".join(f"#define {name.upper()}_{key} {value}" for key, value in macros.items()),
        tables="\n".join(writer.tables),
        real=writer.real,
        inputs=schema.inputs_count,
        outputs=schema.outputs_count,
        scaled_input=scaled_input,
        scaled_output=scaled_output,
        layers=layers,
    )
