"""FANN 2.2 in double precision, through ctypes: one call for an epoch."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import POINTER, c_double, c_float, c_uint, c_void_p
from dataclasses import replace

import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.peers import compiled_rows
from benchmarks.timing import Contestant

fann = ctypes.CDLL("libdoublefann.so.2")
ALGORITHMS = {"aforge": 0, "rprop": 2}
SIGMOID, LINEAR_ERROR = 3, 0


class TrainData(ctypes.Structure):
    _fields_ = (
        ("error", c_void_p * 3),
        ("counts", c_uint * 3),
        ("inputs", POINTER(POINTER(c_double))),
        ("targets", POINTER(POINTER(c_double))),
    )


fann.fann_create_standard_array.restype = c_void_p
fann.fann_create_train.restype = POINTER(TrainData)
fann.fann_run.restype = POINTER(c_double)


def learning(case: Case) -> Contestant | None:
    if case.rule not in ALGORITHMS or case.dtype != "float64" or case.classify:
        return None
    sizes = case.sizes
    # Its time for a row is the same in a batch of any size.
    rows = compiled_rows(replace(case, batch=1))
    network = c_void_p(fann.fann_create_standard_array(len(sizes), (c_uint * len(sizes))(*sizes)))
    fann.fann_set_activation_function_hidden(network, SIGMOID)
    fann.fann_set_activation_function_output(network, SIGMOID)
    fann.fann_set_train_error_function(network, LINEAR_ERROR)
    fann.fann_set_training_algorithm(network, ALGORITHMS[case.rule])
    fann.fann_set_learning_rate(network, c_float(case.rate))
    fann.fann_set_learning_momentum(network, c_float(case.momentum))
    fann.fann_set_rprop_delta_zero(network, c_float(1e-3))
    data = fann.fann_create_train(rows, sizes[0], sizes[-1])
    np.ctypeslib.as_array(data[0].inputs[0], (rows, sizes[0]))[...] = case.inputs[:rows]
    np.ctypeslib.as_array(data[0].targets[0], (rows, sizes[-1]))[...] = case.targets[:rows]

    def outputs() -> Array:
        found = (fann.fann_run(network, data[0].inputs[row]) for row in range(rows))
        return np.array([values[: sizes[-1]] for values in found])

    weakref.finalize(outputs, fann.fann_destroy, network)
    weakref.finalize(outputs, fann.fann_destroy_train, data)
    return Contestant(lambda: fann.fann_train_epoch(network, data), rows, outputs)
