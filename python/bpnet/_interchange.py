"""Loading and exporting. The code behind each is imported on use."""

from __future__ import annotations

from typing import Any

from bpnet._activations import kernel_of
from bpnet._arrays import as_finite
from bpnet._network import ActivationNetwork
from bpnet._types import File


def load(path: File) -> Any:
    """Return the network or learner in a model file, given by its path or open in binary.

    No code in the file is run. A damaged or foreign file is a ValueError.

    Examples
    --------
    >>> import io
    >>> file = io.BytesIO()
    >>> bpnet.ActivationNetwork(bpnet.TanhFunction(), 3, 2).save(file)
    >>> load(file)
    ActivationNetwork(TanhFunction(), 3, 2)
    """
    from bpnet._files import state

    return state.load(path, ActivationNetwork)


def export_onnx(network: ActivationNetwork, path: File) -> None:
    """Write the network, scaling included, as an ONNX model of opset 17.

    It maps ``input`` to ``output``, both rows × columns in the network's dtype. This needs
    the ``onnx`` package.
    """
    from bpnet._export.to_onnx import onnx_model

    _write(onnx_model(_exportable(network)).SerializeToString(), path)


def export_c(network: ActivationNetwork, path: File, name: str = "network") -> None:
    """Write the network, scaling included, as a C99 header that needs only ``<math.h>``.

    It defines ``<name>_compute(const double *input, double *output)``, with ``float`` for a
    float32 network, and the macros ``<NAME>_INPUTS``, ``<NAME>_OUTPUTS`` and, if the inputs
    have names, ``<NAME>_INPUT_NAMES``. It uses no heap and no mutable statics.
    """
    from bpnet._export.to_c import c_header

    _write(c_header(_exportable(network), name).encode("ascii"), path)


def _exportable(network: ActivationNetwork) -> ActivationNetwork:
    if not isinstance(network, ActivationNetwork):
        raise TypeError(f"expected an ActivationNetwork, got {network!r}")
    for function in network._functions:
        if not kernel_of(function):
            raise ValueError(f"only built-in activations can be exported, got {function!r}")
    parameters = network.get_parameters()
    as_finite("parameters", parameters, parameters.shape, network.dtype)
    return network


def _write(content: bytes, path: File) -> None:
    from bpnet._files.atomic import writing

    with writing(path) as file:
        file.write(content)
