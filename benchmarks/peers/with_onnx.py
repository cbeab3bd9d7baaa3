"""ONNX Runtime with all its graph optimisations, on the model that bpnet exports."""

from __future__ import annotations

import io
from typing import Any

import onnxruntime

import bpnet
from benchmarks import ours
from benchmarks.cases import Array, Case
from benchmarks.timing import Contestant


def running(case: Case, x: Array) -> Contestant:
    file = io.BytesIO()
    bpnet.export_onnx(ours.network(case), file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = bpnet.get_threads()
    session: Any = onnxruntime.InferenceSession(file.getvalue(), options)
    names, feed = ["output"], {"input": x}
    return Contestant(lambda: session.run(names, feed)[0], len(x))


def computing(case: Case) -> Contestant:
    return running(case, case.inputs)


def one_row(case: Case) -> Contestant:
    return running(case, case.inputs[:1])
