"""Choose the device and the threads before anything imports torch, then load the fixtures."""

import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Only `pytest -m gpu` sees a GPU, a Mac's too: the others' equalities are those of a CPU.
    if "gpu" not in config.getoption("markexpr").split("not")[0]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more
    config.pluginmanager.import_plugin("tiny_fixtures")


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `pytest -m gpu`")
