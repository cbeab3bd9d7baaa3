"""PyTorch's ``EmbeddingBag`` with sparse gradients, under ``SparseAdam`` or descent.

Descent has no momentum, whatever the case, since that would make its steps dense.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from benchmarks.cases import Case
from benchmarks.peers import with_torch
from benchmarks.timing import Contestant

STEPS = 64


class Network(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        dense = with_torch.model(case)
        self.bag = torch.nn.EmbeddingBag.from_pretrained(
            dense[0].weight.data.T.contiguous(),
            freeze=False,
            mode="sum",
            sparse=True,
            include_last_offset=True,
        )
        self.thresholds, self.upper = dense[0].bias, dense[1:]

    def forward(self, rows: Any) -> Any:
        return self.upper(self.bag(*rows) + self.thresholds)


def bags(x: Any) -> list[Any]:
    return [torch.from_numpy(part) for part in (x.indices, x.indptr, x.data)]


def sparse_learning(case: Case) -> Contestant:
    network, rows = Network(case), min(case.rows // case.batch, STEPS) * case.batch
    if case.rule == "adam":
        dense = [network.thresholds, *network.upper.parameters()]
        optimizers = [
            torch.optim.SparseAdam(network.bag.parameters(), case.rate),
            torch.optim.Adam(dense, case.rate, fused=True),
        ]
    else:
        optimizers = [torch.optim.SGD(network.parameters(), case.rate)]
    spans = [np.s_[start : start + case.batch] for start in range(0, rows, case.batch)]
    batches = [(bags(case.inputs[span]), torch.from_numpy(case.targets[span])) for span in spans]

    def run() -> None:
        for inputs, targets in batches:
            for optimizer in optimizers:
                optimizer.zero_grad()
            (with_torch.summed_loss(case, network(inputs), targets) / case.batch).backward()
            for optimizer in optimizers:
                optimizer.step()

    seen = bags(case.inputs[:rows])
    return Contestant(run, rows, lambda: with_torch.forward(case, network, seen))


def sparse_computing(case: Case) -> Contestant:
    network, x = Network(case), bags(case.inputs)
    return Contestant(lambda: with_torch.forward(case, network, x), case.rows)
