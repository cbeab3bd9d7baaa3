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
from bpnet._interchange import export_c, export_onnx, load
from bpnet._layers import ActivationLayer, ActivationNeuron
from bpnet._learners.back_propagation import BackPropagationLearning
from bpnet._learners.base import Learner
from bpnet._learners.batch import (
    AdamLearning,
    GradientDescentLearning,
    ResilientBackpropagationLearning,
)
from bpnet._learners.levenberg_marquardt import LevenbergMarquardtLearning
from bpnet._learners.per_sample import DeltaRuleLearning, PerceptronLearning
from bpnet._learners.rehearsal import RehearsalLearning
from bpnet._losses import (
    AbsoluteLoss,
    CrossEntropyLoss,
    HuberLoss,
    PoissonLoss,
    QuantileLoss,
    SquaredLoss,
)
from bpnet._network import ActivationNetwork, layer_gradients
from bpnet._training.history import History
from bpnet._training.train import train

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
    "History",
    "HuberLoss",
    "IdentityFunction",
    "LeakyReluFunction",
    "Learner",
    "LevenbergMarquardtLearning",
    "MaxoutFunction",
    "NguyenWidrow",
    "PReluFunction",
    "PerceptronLearning",
    "PoissonLoss",
    "QuantileLoss",
    "RehearsalLearning",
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
    "export_c",
    "export_onnx",
    "get_threads",
    "layer_gradients",
    "load",
    "set_threads",
    "show_config",
    "train",
]
