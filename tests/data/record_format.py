"""Write the sample of today's format version. Those of released versions must never change."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import bpnet
from bpnet._files.migrations import VERSION

rng = np.random.default_rng(0)
x, t = rng.normal(5, 3, (8, 3)), rng.normal(size=(8, 2))
functions = [bpnet.PReluFunction(), bpnet.MaxoutFunction(), bpnet.IdentityFunction()]
network = bpnet.ActivationNetwork(functions, 3, 4, 3, 2, initializer=bpnet.He(), seed=0)
network.fit_scaling(pd.DataFrame(x, columns=list("abc")), pd.DataFrame(t, columns=list("uv")))
adam = bpnet.AdamLearning(network, 0.01, batch_size=3, dropout=0.2, loss=bpnet.HuberLoss(), seed=0)
teacher = bpnet.RehearsalLearning(adam, 5, seed=0)
teacher.run_epoch(x, t)

path = Path(__file__).parent / "formats" / f"v{VERSION}.bpnet"
teacher.save(path)
path.with_suffix(".pickle").write_bytes(pickle.dumps(teacher, protocol=4))
expected = {"inputs": x, "targets": t, "outputs": network.compute(x)}
teacher.run_epoch(x, t)
expected["resumed"] = network.get_parameters()
path.with_suffix(".json").write_text(json.dumps(expected, default=np.ndarray.tolist) + "\n")
