import gc
import os
from pathlib import Path

import pytest
from dispatcher_hip.device import HipDevice


@pytest.fixture(scope="session")
def _model():
    from tests.backends.hip.standin.model import Model

    model, load = Model(Path(os.environ["ROCM_PATH"]) / "lib" / "libamdhip64.so"), HipDevice.load

    def tell_and_load(device, kernel, binary):
        model.kernels[binary] = kernel
        return load(device, kernel, binary)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HipDevice, "load", tell_and_load)
        yield model


@pytest.fixture
def hip(_model):
    """The stand-in. Every case must leave the runtime as it found it."""
    _model.calls.clear()
    yield _model
    gc.collect()
    _model.finish()
    misuses, _model.misuses = _model.misuses, []
    assert not misuses, "\n".join(misuses)
    assert _model.fault is None
    assert not _model.failures, "a planted failure was never reached"
    assert not _model.events, "an event was not destroyed"
    thread = _model.thread
    assert (thread.device, thread.capture_mode, thread.last_error) == (0, 0, 0)
