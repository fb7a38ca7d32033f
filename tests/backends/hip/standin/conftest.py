import gc
import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def _model():
    from tests.backends.hip.standin.model import Model

    return Model(Path(os.environ["ROCM_PATH"]) / "lib" / "libamdhip64.so")


@pytest.fixture
def hip(_model):
    """The stand-in. Every case must leave the runtime as it found it."""
    _model.calls.clear()
    yield _model
    gc.collect()
    _model.finish()
    misuses, _model.misuses = _model.misuses, []
    assert not misuses, "\n".join(misuses)
    fault, _model.fault = _model.fault, None
    assert fault is None, fault
    assert not _model.failures, "a planted failure was never reached"
    assert not _model.events, "an event was not destroyed"
    thread = _model.thread
    assert (thread.device, thread.capture_mode, thread.last_error) == (0, 0, 0)
