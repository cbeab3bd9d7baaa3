import io
import locale
import os
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from support import ALL_FUNCTIONS, Softplus, assert_close, data_for, name_of, small_network

import bpnet

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
NAMES = ['quote" \\ */ ??/', "new\nline %s", "größe 1"]
PROGRAM = r"""
#include <stdio.h>
#include "model.h"
#include "model.h"
int main(void) {
    static const char *const names[] = MY_MODEL_INPUT_NAMES;
    REAL x[MY_MODEL_INPUTS], y[MY_MODEL_OUTPUTS];
    for (int i = 0; i < MY_MODEL_INPUTS; i++) fprintf(stderr, "%s|", names[i]);
    while (fread(x, sizeof x, 1, stdin)) {
        my_model_compute(x, y);
        for (int j = 0; j < MY_MODEL_OUTPUTS; j++) printf("%.17g ", y[j]);
    }
    return 0;
}
"""


@pytest.fixture(params=[np.float64, np.float32])
def dtype(request):
    return request.param


@pytest.fixture(params=ALL_FUNCTIONS, ids=name_of)
def model(request, dtype):
    """A scaled network with named inputs, and rows for it."""
    functions = [request.param, request.param, bpnet.IdentityFunction()]
    network = bpnet.ActivationNetwork(functions, 3, 5, 4, 2, dtype=dtype)
    size = len(network.get_parameters())
    network.set_parameters(np.random.default_rng(0).normal(0, 0.3, size))
    x, t = data_for(network, 20)
    x = (x * [1, 30, 0.01] + [1e4, 0, 5]).astype(dtype)
    network.fit_scaling(pd.DataFrame(x, columns=NAMES), 100 * t)
    return network, x


def header(network, **options):
    bpnet.export_c(network, file := io.BytesIO(), **options)
    return file.getvalue()


def test_onnx_runtime_reproduces_compute(model, dtype, tmp_path):
    network, x = model
    bpnet.export_onnx(network, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == 17
    (outputs,) = onnxruntime.InferenceSession(path).run(None, {"input": x})
    assert outputs.dtype == dtype
    assert_close(outputs, network.compute(x), 100 * np.finfo(dtype).eps)


@needs_gcc
def test_the_c_header_reproduces_compute_and_keeps_names_as_text(model, dtype, tmp_path):
    network, x = model
    bpnet.export_c(network, tmp_path / "model.h", "my_model")
    (tmp_path / "main.c").write_text(PROGRAM)
    real = "double" if dtype is np.float64 else "float"
    strict = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wconversion"]
    options = {"cwd": tmp_path, "check": True, "env": os.environ | {"LD_PRELOAD": ""}}
    subprocess.run(["gcc", *strict, f"-DREAL={real}", "main.c", "-lm", "-o", "main"], **options)
    done = subprocess.run([tmp_path / "main"], input=x.tobytes(), capture_output=True, **options)
    outputs = np.array(done.stdout.split(), float).reshape(len(x), -1)
    assert_close(outputs, network.compute(x), 100 * np.finfo(dtype).eps)
    assert done.stderr.decode().replace("\r", "").split("|")[:-1] == NAMES


@pytest.mark.skipif(not shutil.which("localedef"), reason="needs localedef")
def test_a_decimal_comma_locale_gives_the_same_header(tmp_path, monkeypatch):
    source = 'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n'
    (tmp_path / "source").write_text(source)
    command = ["localedef", "-c", "-i", tmp_path / "source", tmp_path / "comma"]
    subprocess.run(command, capture_output=True, check=False)  # it warns of the other categories
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    expected, before = header(small_network()), locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, "comma")
    except locale.Error:
        pytest.skip("localedef has no character maps")
    try:
        assert locale.str(0.5) == "0,5"
        assert header(small_network()) == expected
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)


@pytest.mark.parametrize("name", ["", "2x", "a-b", "a b", "größe", "a\n", "x(){}"])
def test_a_name_that_is_no_identifier_is_refused(name):
    with pytest.raises(ValueError, match="C identifier"):
        header(small_network(), name=name)


@pytest.mark.parametrize("export", [bpnet.export_c, bpnet.export_onnx])
def test_a_users_activation_is_refused(export, tmp_path):
    with pytest.raises(ValueError, match="built-in"):
        export(bpnet.ActivationNetwork(Softplus(), 1, 1), tmp_path / "model")
    assert not list(tmp_path.iterdir())
