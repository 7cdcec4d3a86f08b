import pytest


@pytest.fixture
def without_self_test(monkeypatch):
    """Each new set of features would start a child process. The conformance tests run the same checks."""
    monkeypatch.setattr("kvferry.kernels.selection.failure_of", lambda *_, **__: None)
