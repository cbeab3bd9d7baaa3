"""An ensemble as C: a function for each network, and one that takes their mean."""

from __future__ import annotations

from typing import Any

import numpy as np

from bpnet._exchange.c_source import Header, block
from bpnet._exchange.chain import chain_of
from bpnet._exchange.to_c import Body
from bpnet._model.ensemble import Ensemble
from bpnet._model.network import state_of


def ensemble_header(ensemble: Ensemble, name: str, dtype: np.dtype[Any] | None) -> str:
    header = Header(name, ensemble.dtype if dtype is None else dtype)
    real, count, outputs = header.real, len(ensemble.networks), ensemble.outputs_count
    members, stack_bytes = [], 0
    for index, network in enumerate(ensemble.networks):
        body = Body(header, chain_of(state_of(network), header.dtype))
        members.append(header.function(f"member{index}", body.statements) + ",")
        stack_bytes = max(stack_bytes, body.stack_bytes)
    each_output = f"for (long j = 0; j < {outputs}; j++)"
    # Called through a table, the members are not inlined, so their arrays do not add up.
    table = f"static void (*const members[{count}])(const {real} *, {real} *) ="
    one_member = ["members[k](input, one);", f"{each_output} total[j] += one[j];"]
    statements = [
        block(table, members) + ";",
        f"{real} one[{outputs}], total[{outputs}] = {{0}};",
        block(f"for (long k = 0; k < {count}; k++)", one_member),
        f"{each_output} output[j] = total[j] / {header.number(count)};",
    ]
    header.function("compute", statements)
    return header.text(
        f"The mean of {count} networks",
        ensemble.input_names,
        inputs=ensemble.inputs_count,
        outputs=outputs,
        stack_bytes=stack_bytes + 2 * outputs * header.dtype.itemsize,
    )
