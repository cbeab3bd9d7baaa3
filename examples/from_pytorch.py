"""A model that is trained in PyTorch, brought in, and served one row at a time.

This needs PyTorch. The server does not: it only loads the model file.
"""

import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import bpnet

pixels, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(np.float32(pixels / 16), labels, random_state=0)

torch.set_num_threads(1)  # its best setting for single rows
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 10)
)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(60):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
    optimizer.step()
model.eval()

file = io.BytesIO()  # or a path
bpnet.from_torch(model).save(file)
network = bpnet.load(file)
print(network)


def serve(name: str, predict: Callable[[Any], Any], rows: list[Any]) -> None:
    start = time.perf_counter()
    scores = [predict(row) for row in rows]
    microseconds = (time.perf_counter() - start) / len(rows) * 1e6
    accuracy = np.mean([int(each.argmax()) for each in scores] == test_y)
    print(f"{name:8} accuracy {accuracy:.1%}, {microseconds:5.1f} microseconds a row")


with torch.inference_mode():
    serve("PyTorch", model, list(torch.tensor(test_x)))
serve("bpnet", network.compute, list(test_x))
