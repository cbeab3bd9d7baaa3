"""Each library at its defaults on one thread, with the least preparation that it needs."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics

import bpcore
import bpnet.sklearn
from benchmarks.tables.sources import Source, Split, split

_MOST_CATEGORIES = 255  # that HistGradientBoosting takes


def _words(table: Any) -> list[str]:
    return list(table.select_dtypes(exclude=["number", "bool"]))


def _ours(data: Split, regression: bool, seed: int) -> tuple[Any, Any, Any]:
    kind = bpnet.sklearn.TableRegressor if regression else bpnet.sklearn.TableClassifier
    return kind(random_state=seed, verbose=False), data.train, data.test


def _catboost(data: Split, regression: bool, seed: int) -> tuple[Any, Any, Any]:
    import catboost

    words = _words(data.train)
    kind = catboost.CatBoostRegressor if regression else catboost.CatBoostClassifier
    model = kind(
        cat_features=words, random_seed=seed, thread_count=1, verbose=0, allow_writing_files=False
    )
    blanks = dict.fromkeys(words, "")
    return model, data.train.fillna(blanks), data.test.fillna(blanks)


def _boosting(data: Split, regression: bool, seed: int) -> tuple[Any, Any, Any]:
    kinds = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
    types = {
        name: pd.CategoricalDtype(data.train[name].value_counts().index[:_MOST_CATEGORIES])
        for name in _words(data.train)
    }
    return kinds[regression](random_state=seed), data.train.astype(types), data.test.astype(types)


def _realmlp(data: Split, regression: bool, seed: int) -> tuple[Any, Any, Any]:
    import pytabkit

    kind = pytabkit.RealMLP_TD_Regressor if regression else pytabkit.RealMLP_TD_Classifier
    # It refuses missing numbers.
    fills = dict(data.train.median(numeric_only=True)) | dict.fromkeys(_words(data.train), "")
    model = kind(random_state=seed, device="cpu", n_threads=1, verbosity=0)
    return model, data.train.fillna(fills), data.test.fillna(fills)


class Contender(NamedTuple):
    module: str
    prepare: Callable[[Split, bool, int], tuple[Any, Any, Any]]

    def version(self) -> str:
        if self.module != "bpnet":
            return metadata.version("scikit-learn" if self.module == "sklearn" else self.module)
        # Ours changes between releases, so its code is part of its version.
        files = sorted(Path(bpnet.__file__).parent.rglob("*.py"))
        files += sorted(Path(bpcore.__file__).parent.rglob("*.so"))
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        return f"{bpnet.__version__}+{digest[:8]}"

    def measure(self, source: Source, seed: int) -> dict[str, float]:
        """Return the test loss, the fit's CPU seconds and, if it has intervals, their coverage."""
        data = split(source, seed)
        model, train, test = self.prepare(data, source.regression, seed)
        truth, start = data.test_targets.to_numpy(), time.process_time()
        model.fit(train, data.train_targets.to_numpy())
        figures = {"seconds": time.process_time() - start}
        if source.regression:
            figures["loss"] = metrics.root_mean_squared_error(truth, model.predict(test))
        else:
            figures["loss"] = metrics.log_loss(truth, model.predict_proba(test))
        if hasattr(model, "predict_interval"):
            lower, upper = model.predict_interval(test).T
            figures["coverage"] = np.mean((lower <= truth) & (truth <= upper))
        return {name: float(figure) for name, figure in figures.items()}


CONTENDERS = {
    "bpnet": Contender("bpnet", _ours),
    "CatBoost": Contender("catboost", _catboost),
    "HistGradientBoosting": Contender("sklearn", _boosting),
    "RealMLP": Contender("pytabkit", _realmlp),
}
