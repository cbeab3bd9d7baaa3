"""A fitted estimator predicts the same from a model file, from ONNX and from skops."""

import io
import json
import pickle
import zipfile

import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.sparse
import skl2onnx
import skops.io
from sklearn import datasets, neural_network
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import optional, run_python, small_network

import bpnet
from bpnet.sklearn import MLPClassifier, MLPRegressor, load

onnxruntime = optional("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y = datasets.load_iris(return_X_y=True)
FRAME = pd.DataFrame(X, columns=["array", "größe", "c", "d"])
WORDS = np.array(["array", "größe", 'quo"te'])[Y]
CLASSES = {
    "binary": Y == 1,
    "one class": np.full(150, 7),
    "two words": WORDS[np.minimum(Y, 1) * 50],
    "words": WORDS,
    "objects": WORDS.astype(object),
    "categories": pd.Series(WORDS, dtype="category"),
    "large numbers": (Y - 1) * 2**60 + 1,
    "bytes of numbers": Y.astype(np.uint8),
    "floats": Y.astype(np.float32) - 1,
    "two labels": (X[:, :2] > [5.8, 3]).astype(int),
    "labels": (X.mean(axis=0) < X).astype(int),
}
TARGETS = {"target": X[:, 3], "targets": X[:, 2:], "poisson": Y}


def new_model(task, **parameters):
    parameters = {"hidden_layer_sizes": (6, 5), "max_iter": 30, "random_state": 0} | parameters
    if task in TARGETS:
        return MLPRegressor("poisson" if task == "poisson" else "squared_error", **parameters)
    return MLPClassifier(learning_rate_init=0.02, **parameters)


@pytest.fixture(params=[*CLASSES, *TARGETS])
def task(request):
    return request.param


@pytest.fixture
def y(task):
    return (CLASSES | TARGETS)[task]


def saved(model):
    model.save(file := io.BytesIO())
    return file


def assert_same(first, second):
    """The same values of the same types, in the parameters and in the public attributes."""
    public = [{k: v for k, v in vars(m).items() if not k.startswith("_")} for m in (first, second)]
    assert type(first) is type(second)
    assert public[0].keys() == public[1].keys()
    for name, value in public[0].items():
        other = public[1][name]
        assert type(other) is type(value), name
        if isinstance(value, np.random.RandomState):
            value, other = (each.get_state(legacy=False) for each in (value, other))
        np.testing.assert_equal(other, value, name)
        assert getattr(other, "dtype", None) == getattr(value, "dtype", None), name


def run(model, x):
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: x})


def assert_predicts(outputs, model, x):
    close = dict.fromkeys(["rtol", "atol"], 1e-4 if x.dtype == np.float32 else 1e-12)
    if hasattr(model, "predict_proba"):
        assert outputs[0].tolist() == model.predict(x).tolist()
        np.testing.assert_allclose(outputs[1], model.predict_proba(x), **close)
    else:
        np.testing.assert_allclose(*outputs, model.predict(x).reshape(len(x), -1), **close)
    assert outputs[-1].dtype == x.dtype


class TestFiles:
    def test_a_loaded_estimator_is_the_same_and_learns_on_the_same(self, task, y, tmp_path):
        model = new_model(task, dropout=0.1).fit(FRAME, y)
        model.save(tmp_path / "model")
        twin = load(tmp_path / "model")
        assert_same(model, twin)
        np.testing.assert_array_equal(twin.predict(FRAME), model.predict(FRAME), strict=True)
        assert_same(model.partial_fit(FRAME, y), twin.partial_fit(FRAME, y))
        with pytest.raises(ValueError, match="order"):
            twin.predict(FRAME[FRAME.columns[::-1]])

    @pytest.mark.parametrize(
        "labels",
        [
            np.array(["2020-01-01", "2021-06-01", "2022-01-01"], "M8[ns]")[Y],
            Y.astype("m8[D]"),
            scipy.sparse.csr_matrix(CLASSES["labels"]),
        ],
        ids=["dates", "durations", "sparse"],
    )
    def test_rarer_labels(self, labels):
        model = new_model("words").fit(X, labels)
        twin = load(saved(model))
        assert_same(model, twin)
        assert type(twin.predict(X)) is type(model.predict(X))

    @pytest.mark.parametrize(
        "parameters",
        [
            {"class_weight": {"array": 2.5}, "n_iter_no_change": np.inf},
            {"class_weight": {np.str_("größe"): np.float32(3)}, "hidden_layer_sizes": [3]},
            {"hidden_layer_sizes": np.array([3, 2]), "alpha": np.float64(0.1), "solver": "lbfgs"},
            {"hidden_layer_sizes": np.int64(3), "early_stopping": "loss", "warm_start": True},
            {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.5, "shuffle": np.True_},
            {"random_state": np.random.RandomState(1), "hidden_layer_sizes": ()},
            {"random_state": np.random.RandomState(np.random.PCG64(1))},
            {"random_state": np.random.RandomState(np.random.Philox(1))},
        ],
        ids=lambda parameters: ",".join(parameters),
    )
    @pytest.mark.parametrize("through", ["file", "pickle", "skops"])
    def test_parameters_keep_their_types_and_their_effect(self, parameters, through):
        if through == "skops" and any(name in str(parameters) for name in ("PCG", "Philox")):
            pytest.skip("skops has only the default bit generator")
        model = new_model("words", **parameters).fit(X.astype(np.float32), WORDS)
        twin = {
            "file": lambda: load(saved(model)),
            "pickle": lambda: pickle.loads(pickle.dumps(model)),
            "skops": lambda: skops.io.loads(skops.io.dumps(model), trusted=[MLPClassifier]),
        }[through]()
        if through != "skops":  # it turns some of NumPy's scalars into Python's
            assert_same(model, twin)
        for each in (model, twin):
            if hasattr(each, "partial_fit") and not each.early_stopping:
                each.partial_fit(X, WORDS)
            each.fit(X, WORDS)
        np.testing.assert_array_equal(twin.predict_proba(X), model.predict_proba(X))

    def test_parameters_may_have_changed_since_the_fit(self):
        model = new_model("target", solver="lm", max_iter=3).fit(X, Y)
        model.set_params(solver="adam", loss="poisson", activation="tanh", hidden_layer_sizes=2)
        np.testing.assert_array_equal(load(saved(model)).predict(X), model.predict(X))
        model = new_model("target").fit(X, Y).set_params(loss="poisson")
        assert_same(load(saved(model)), model)

    def test_each_load_names_the_other(self):
        with pytest.raises(ValueError, match=r"use bpnet\.sklearn\.load"):
            bpnet.load(saved(new_model("words").fit(X, WORDS)))
        with pytest.raises(ValueError, match=r"use bpnet\.load"):
            load(saved(small_network()))

    def test_what_a_file_cannot_hold_is_refused(self, tmp_path):
        class Mine(MLPRegressor):
            pass

        with pytest.raises(NotFittedError):
            MLPRegressor().save(tmp_path / "model")
        for model in (Mine(max_iter=1), MLPRegressor(max_iter=1, random_state=np.random)):
            with pytest.raises(ValueError, match="Use pickle"):
                model.fit(X, Y).save(tmp_path / "model")
        assert not list(tmp_path.iterdir())

    @pytest.fixture(scope="class")
    @staticmethod
    def members():
        with zipfile.ZipFile(saved(new_model("words").fit(FRAME, WORDS))) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    @staticmethod
    def edited(members, path, value):
        contents = place = json.loads(members["model.json"])
        for key in ("estimator", *path)[:-1]:
            place = place[key]
        place[("estimator", *path)[-1]] = value
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, data in (members | {"model.json": json.dumps(contents)}).items():
                archive.writestr(name, data)
        return file

    @pytest.mark.parametrize(
        ("path", "value"),
        [
            (["class"], "AdamLearning"),
            (["parameters", "activation"], "tanh"),
            (["parameters", "alpha"], -1),
            (["parameters", "unknown"], 1),
            (["attributes", "predict"], 1),
            (["attributes", "n_features_in_"], 5),
            (["attributes", "_multilabel"], True),
            (["attributes", "classes_", "ndarray", "dtype"], "U99999999"),
            (["attributes", "classes_", "ndarray", "values"], ["x" * 10**5, *[""] * 10**5]),
            (["attributes", "classes_"], {"ndarray": {"dtype": "i8", "shape": [1], "values": [1]}}),
            (["attributes", "_random", "random_state", "dict", 0, 1], "seed"),
            (["attributes", "_random", "random_state", "dict", 1, 1, "dict", 1, 1], 10**6),
            (["progress", "slowdowns"], 10**18),
        ],
        ids=lambda value: str(value)[:30],
    )
    def test_damage_is_reported(self, members, path, value):
        with pytest.raises(ValueError, match="damaged"):
            load(self.edited(members, path, value))

    def test_any_wrong_value_is_a_value_error_or_leaves_a_usable_model(self, members):
        def paths(value, path=()):
            yield path
            for key in value if isinstance(value, dict) else ():
                yield from paths(value[key], (*path, key))

        for path in paths(json.loads(members["model.json"])["estimator"]):
            for value in (None, -1, "x", [], {}):
                try:
                    model = load(self.edited(members, path, value))
                except ValueError:
                    continue
                assert model.predict(FRAME).shape == (150,), (path, value)


class TestOnnx:
    @pytest.mark.parametrize("dtype", [np.float64, np.float32])
    def test_the_export_is_the_whole_predictor(self, task, y, dtype):
        model = new_model(task).fit(X, y)
        bpnet.export_onnx(model, file := io.BytesIO(), dtype=dtype)
        exported, x = onnx.load_from_string(file.getvalue()), X.astype(dtype)
        assert_predicts(run(exported, x), model, x)
        names = [each.name for each in exported.graph.output]
        assert names == (["output"] if task in TARGETS else ["label", "probabilities"])

    def test_the_columns_names_and_the_dtype_are_the_estimators(self):
        model = new_model("words").fit(FRAME.astype(np.float32), WORDS)
        bpnet.export_onnx(model, file := io.BytesIO())
        exported = onnx.load_from_string(file.getvalue())
        assert json.loads(exported.metadata_props[0].value) == list(FRAME)
        assert run(exported, X.astype(np.float32))[1].dtype == np.float32

    def test_what_cannot_be_exported_is_refused(self):
        with pytest.raises(NotFittedError):
            bpnet.export_onnx(MLPClassifier(), io.BytesIO())
        with pytest.raises(TypeError, match="network_"):
            bpnet.export_c(new_model("words").fit(X, WORDS), io.BytesIO())


class TestPipelines:
    @pytest.mark.parametrize("dtype", [np.float64, np.float32])
    def test_through_skl2onnx(self, task, y, dtype):
        pipeline, x = make_pipeline(StandardScaler(), new_model(task)).fit(X, y), X.astype(dtype)
        options = None if task in TARGETS else {"zipmap": False}
        assert_predicts(run(skl2onnx.to_onnx(pipeline, x[:1], options=options), x), pipeline, x)

    @pytest.mark.parametrize("labels", [Y, WORDS, Y % 2], ids=["numbers", "words", "binary"])
    @pytest.mark.parametrize(
        "options",
        [
            None,
            {"zipmap": "columns"},
            {"zipmap": False, "output_class_labels": True},
        ],
        ids=str,
    )
    def test_skl2onnxs_options_act_as_on_scikit_learns_own(self, labels, options):
        results, x = [], X.astype(np.float32)
        for kind in (MLPClassifier, neural_network.MLPClassifier):
            model = make_pipeline(StandardScaler(), kind(max_iter=20, random_state=0)).fit(
                X, labels
            )
            exported = skl2onnx.to_onnx(model, x[:1], options=options and {kind: options})
            names = [each.name for each in exported.graph.output]
            results.append(dict(zip(names, map(pd.DataFrame, run(exported, x)), strict=True)))
        assert list(results[0]) == list(results[1])
        for name, ours in results[0].items():
            pd.testing.assert_frame_equal(ours, results[1][name], atol=1e-5)

    def test_the_option_nocl_numbers_the_classes(self):
        model, x = new_model("words").fit(X, WORDS), X.astype(np.float32)
        labels, _ = run(skl2onnx.to_onnx(model, x, options={"zipmap": False, "nocl": True}), x)
        np.testing.assert_array_equal(model.classes_[labels], model.predict(x))

    @pytest.mark.parametrize("opset", [12, 15, None])
    def test_in_a_search_and_at_other_opsets(self, opset):
        search = GridSearchCV(new_model("words"), {"alpha": [0, 1]}, cv=2).fit(X, Y)
        x = X.astype(np.float32)
        exported = skl2onnx.to_onnx(search, x[:1], target_opset=opset, options={"zipmap": False})
        assert_predicts(run(exported, x), search, x)

    @pytest.mark.parametrize("first", ["skl2onnx", "bpnet.sklearn"])
    def test_either_may_be_imported_first(self, first):
        code = f"""
            import sys, importlib.util, {first}
            print("skl2onnx" in sys.modules, "onnx" in sys.modules)
            importlib.util.find_spec("skl2onnx")
            import numpy as np, skl2onnx, bpnet.sklearn
            x = np.eye(3, dtype=np.float32)
            model = bpnet.sklearn.MLPClassifier(max_iter=1).fit(x, [0, 1, 2])
            print(skl2onnx.to_onnx(model, x).graph.output[1].name)
            print(type(skl2onnx.__loader__).__name__)
        """
        loaded = [str(first == "skl2onnx")] * 2
        assert run_python(code).split() == [*loaded, "output_probability", "SourceFileLoader"]

    def test_through_skops(self, task, y):
        pipeline = make_pipeline(StandardScaler(), new_model(task)).fit(FRAME, y)
        data = skops.io.dumps(pipeline)
        (unknown,) = skops.io.get_untrusted_types(data=data)
        twin = skops.io.loads(data, trusted=[unknown])
        np.testing.assert_array_equal(twin.predict(FRAME), pipeline.predict(FRAME), strict=True)
