"""Writing a network for other runtimes. The code behind each format is imported on use."""

from __future__ import annotations

from bpnet._basics.types import File
from bpnet._model.description import build_model, describe_model
from bpnet._model.network import ActivationNetwork, state_of
from bpnet._model.state import ModelState


def export_onnx(network: ActivationNetwork, path: File) -> None:
    """Write the network, scaling included, as an ONNX model of opset 17.

    It maps ``input`` to ``output``, both rows × columns in the network's dtype. This needs
    the ``onnx`` package.
    """
    from bpnet._exchange.to_onnx import onnx_model

    _write(onnx_model(_exportable(network)).SerializeToString(), path)


def export_c(network: ActivationNetwork, path: File, name: str = "network") -> None:
    """Write the network, scaling included, as a C99 header that needs only ``<math.h>``.

    It defines ``<name>_compute(const double *input, double *output)``, with ``float`` for a
    float32 network, and the macros ``<NAME>_INPUTS``, ``<NAME>_OUTPUTS`` and, if the inputs
    have names, ``<NAME>_INPUT_NAMES``. It uses no heap and no mutable statics.
    """
    from bpnet._exchange.to_c import c_header

    _write(c_header(_exportable(network), name).encode("ascii"), path)


def _exportable(network: ActivationNetwork) -> ModelState:
    """Return a finite copy, which no other thread can change while it is written out."""
    state = state_of(network)
    for activation in state.layout.activations:
        if activation.formula is None:
            raise ValueError(f"only built-in activations can be exported, got {activation!r}")
    return build_model(state.guard.read(lambda: describe_model(state)), compiled=False)


def _write(content: bytes, path: File) -> None:
    from bpnet._files.atomic import writing

    with writing(path) as file:
        file.write(content)
