"""Saving and loading."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import bpnet
from benchmarks import ours
from benchmarks.cases import STANDARD, Case
from benchmarks.peers import installed
from benchmarks.results import FASTEST, OURS, TIE, Result
from benchmarks.timing import Contestant, race


def round_trip(save: Callable[[Any], object], load: Callable[[Any], object]) -> Contestant:
    def run() -> None:
        save(file := io.BytesIO())
        file.seek(0)
        load(file)

    return Contestant(run)


def model_file(case: Case) -> Contestant:
    return round_trip(ours.network(case).save, bpnet.load)


def pickled(case: Case) -> Contestant:
    return round_trip(partial(pickle.dump, ours.network(case)), pickle.load)


def npz_file(case: Case) -> Contestant:
    arrays = [part for weights in case.first_weights() for part in (weights, weights[0])]
    return round_trip(lambda file: np.savez(file, *arrays), lambda file: dict(np.load(file)))


def cases(shapes: list[str]) -> list[Case]:
    return [Case(shape) for shape in shapes or STANDARD]


def files(shapes: list[str]) -> Iterator[Result]:
    """Saving a model to memory and loading it, µs, beside other formats that hold no code."""
    for case in cases(shapes):
        contestants = {
            OURS: model_file(case),
            f"{OURS} pickle": pickled(case),
            "NumPy": npz_file(case),
        }
        if peer := installed("PyTorch"):
            contestants["PyTorch"] = round_trip(*peer.saving_and_loading(case))
        yield Result(case.shape, race(contestants), {FASTEST: TIE})
