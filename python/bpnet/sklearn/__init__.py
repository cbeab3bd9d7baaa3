"""scikit-learn's `MLPClassifier` and `MLPRegressor`, on bpnet's kernels."""

from bpnet.sklearn._estimators import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
