"""scikit-learn's `MLPClassifier` and `MLPRegressor`, on bpnet's kernels."""

from bpnet.sklearn._estimators import MLPClassifier, MLPRegressor
from bpnet.sklearn._on_import import when_imported as _when_imported
from bpnet.sklearn._saving import load

__all__ = ["MLPClassifier", "MLPRegressor", "load"]


def _register_converters() -> None:
    from bpnet.sklearn._skl2onnx import register

    register(MLPClassifier, MLPRegressor)


# skl2onnx finds a converter only in its registry, and takes a second to import.
_when_imported("skl2onnx", _register_converters)
