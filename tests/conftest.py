import logging

import pytest
import torch

from support.servers import ray_cluster

# The models are tiny, and torch's idle threads would spin on the cores that the other processes need.
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """A worker takes a whole file, or a whole package, so that the server which its tests share starts once."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        owner = item.getparent(pytest.Package) or item.getparent(pytest.Module)
        item.add_marker(pytest.mark.xdist_group(owner.nodeid))


@pytest.fixture(scope="module")
def ray():
    """A cluster of two nodes, with the custom resources `first` and `second`, and one `rank` on each."""
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def untouched_logger():
    """A command that runs in this process sets up logging, which the next test must not inherit."""
    yield
    logger = logging.getLogger("kvferry")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def without_self_test(monkeypatch):
    """Each new set of features would start a child process. The conformance tests run the same checks."""
    monkeypatch.setattr("kvferry.kernels.selection.failure_of", lambda *_, **__: None)
