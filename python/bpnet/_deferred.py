"""The public names whose code is imported on first use, so that `import bpnet` stays quick."""

from bpnet._exchange.exporting import export_c, export_onnx
from bpnet._exchange.importing import from_torch, import_onnx
from bpnet._exchange.loading import load
from bpnet._learners.adam import AdamLearning
from bpnet._learners.back_propagation import BackPropagationLearning
from bpnet._learners.gradient_descent import GradientDescentLearning
from bpnet._learners.levenberg_marquardt import LevenbergMarquardtLearning
from bpnet._learners.protocol import Learner
from bpnet._learners.rehearsal import RehearsalLearning
from bpnet._learners.rprop import ResilientBackpropagationLearning
from bpnet._learners.single_layer import DeltaRuleLearning, PerceptronLearning
from bpnet._training.history import History
from bpnet._training.train import train, train_many

__all__ = [
    "AdamLearning",
    "BackPropagationLearning",
    "DeltaRuleLearning",
    "GradientDescentLearning",
    "History",
    "Learner",
    "LevenbergMarquardtLearning",
    "PerceptronLearning",
    "RehearsalLearning",
    "ResilientBackpropagationLearning",
    "export_c",
    "export_onnx",
    "from_torch",
    "import_onnx",
    "load",
    "train",
    "train_many",
]
