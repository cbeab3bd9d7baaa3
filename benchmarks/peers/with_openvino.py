"""OpenVINO in bfloat16, on the model that bpnet exports, with its shape fixed and no copies."""

from __future__ import annotations

import io

import openvino

import bpnet
from benchmarks import ours
from benchmarks.cases import Case
from benchmarks.timing import Contestant


def bfloat16_computing(case: Case) -> Contestant:
    file, core = io.BytesIO(), openvino.Core()
    bpnet.export_onnx(ours.network(case), file)
    model = core.read_model(file.getvalue())
    model.reshape(list(case.inputs.shape))
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": bpnet.get_threads(),
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    x = case.inputs
    return Contestant(lambda: request.infer(x, share_inputs=True, share_outputs=True)[0], len(x))
