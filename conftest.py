"""Names that the docstrings' examples take for granted."""

import numpy as np
import pytest

import bpnet


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(bpnet=bpnet, np=np)
