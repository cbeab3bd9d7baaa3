"""Feed-forward neural networks trained by back-propagation, on a compiled core.

``import bpnet.reference as bpnet`` gives the same library in plain NumPy.
"""

from bpnet._activations import (
    BipolarSigmoidFunction,
    ExponentialFunction,
    IdentityFunction,
    LeakyReluFunction,
    MaxoutFunction,
    PReluFunction,
    ReluFunction,
    SigmoidFunction,
    SignFunction,
    SoftmaxFunction,
    TanhFunction,
    ThresholdFunction,
)
from bpnet._config import __version__, get_threads, set_threads, show_config
from bpnet._errors import DivergenceError
from bpnet._initializers import GaussianWeights, Glorot, He, NguyenWidrow, UniformWeights
from bpnet._layers import ActivationLayer, ActivationNeuron
from bpnet._learners.back_propagation import BackPropagationLearning
from bpnet._learners.base import Learner
from bpnet._learners.batch import (
    AdamLearning,
    GradientDescentLearning,
    ResilientBackpropagationLearning,
)
from bpnet._learners.per_sample import DeltaRuleLearning, PerceptronLearning
from bpnet._losses import (
    AbsoluteLoss,
    CrossEntropyLoss,
    HuberLoss,
    PoissonLoss,
    QuantileLoss,
    SquaredLoss,
)
from bpnet._network import ActivationNetwork, layer_gradients

__all__ = [
    "AbsoluteLoss",
    "ActivationLayer",
    "ActivationNetwork",
    "ActivationNeuron",
    "AdamLearning",
    "BackPropagationLearning",
    "BipolarSigmoidFunction",
    "CrossEntropyLoss",
    "DeltaRuleLearning",
    "DivergenceError",
    "ExponentialFunction",
    "GaussianWeights",
    "Glorot",
    "GradientDescentLearning",
    "He",
    "HuberLoss",
    "IdentityFunction",
    "LeakyReluFunction",
    "Learner",
    "MaxoutFunction",
    "NguyenWidrow",
    "PReluFunction",
    "PerceptronLearning",
    "PoissonLoss",
    "QuantileLoss",
    "ReluFunction",
    "ResilientBackpropagationLearning",
    "SigmoidFunction",
    "SignFunction",
    "SoftmaxFunction",
    "SquaredLoss",
    "TanhFunction",
    "ThresholdFunction",
    "UniformWeights",
    "__version__",
    "get_threads",
    "layer_gradients",
    "set_threads",
    "show_config",
]
