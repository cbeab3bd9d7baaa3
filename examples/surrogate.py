"""A surrogate for a costly simulation. Its networks disagree where no simulation was run.

The spread is a warning and no guarantee: far beyond the data, they can all be wrong together.
"""

import numpy as np
from matplotlib import pyplot
from numpy.typing import NDArray

import bpnet


def simulate(frequency: NDArray[np.float64]) -> NDArray[np.float64]:
    """The amplitude of a damped oscillator that is driven at this frequency, in hertz."""
    ratio = frequency / 50
    return 1 / np.hypot(1 - ratio**2, 0.4 * ratio)


rng = np.random.default_rng(0)
tried = np.concatenate([rng.uniform(10, 42, 20), rng.uniform(62, 90, 20)])[:, None]
results = simulate(tried) + rng.normal(0, 0.03, tried.shape)

functions = [bpnet.TanhFunction(), bpnet.IdentityFunction()]
networks = [bpnet.ActivationNetwork(functions, 1, 8, 1, seed=seed) for seed in range(64)]
learners = [bpnet.AdamLearning(network, 0.03, batch_size=10) for network in networks]
# Bagging: each network learns from its own draw of the rows, with replacement.
draws = rng.multinomial(len(tried), np.full(len(tried), 1 / len(tried)), len(networks))
options = {"epochs": 1500, "schedule": "cosine", "scale": True, "seed": 0}
bpnet.train_many(learners, tried, results, member_weights=draws, **options)

ensemble = bpnet.Ensemble(networks)
for where, frequency in (("among the data", 30), ("in the gap", 52), ("beyond the data", 120)):
    print(
        f"{where}: {ensemble.compute([frequency])[0]:.2f} ± {ensemble.spread([frequency])[0]:.3f}"
    )

grid = np.linspace(0, 120, 241)
mean, spread = ensemble.compute(grid[:, None])[:, 0], ensemble.spread(grid[:, None])[:, 0]
_, ax = pyplot.subplots(layout="constrained")
ax.fill_between(grid, mean - 2 * spread, mean + 2 * spread, alpha=0.25, label="twice the spread")
ax.plot(grid, mean, label=f"mean of {len(networks)} networks")
ax.plot(grid, simulate(grid), "k:", label="truth")
ax.plot(tried, results, "k.", label="simulations")
ax.set(xlabel="frequency (Hz)", ylabel="amplitude")
ax.legend()
pyplot.savefig("surrogate.png")
