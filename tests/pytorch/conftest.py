import pytest

from tests.conftest import GPU

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # The tensors are small, and tests run side by side.


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """Nothing compiled, no dispatcher kept from another target, and CPU tensors on the emulator."""
    from dispatcher.torch.fmha import attention_for

    monkeypatch.setenv("DISPATCHER_TARGET", "emu:gfx942")
    attention_for.cache_clear()
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def device_of(monkeypatch):
    """Sends calls to a target, and gives the PyTorch device for its tensors."""

    def choose(target):
        monkeypatch.setenv("DISPATCHER_TARGET", target)
        return "cpu" if target.startswith("emu") else "cuda"

    return choose


@pytest.fixture
def device(target, device_of):
    return device_of(target)


@pytest.fixture
def gpu(gpu_target, device_of):
    return device_of(gpu_target)


@pytest.fixture(params=["emu:gfx942", GPU])
def one_device(request, device_of):
    """For tests of the host's side, where one emulated layout is enough."""
    return device_of(request.param)


@pytest.fixture
def registered():
    """Our attention under its name in transformers, and no gradients."""
    from dispatcher.transformers import register

    register()
    with torch.no_grad():
        yield
