import pytest

from tests.conftest import HOPPER, USUAL
from tests.ops.fmha.engine import ON_GPU, Engine


@pytest.fixture(
    params=[*map(Engine, USUAL), *(Engine(target, "wgmma") for target in HOPPER), *ON_GPU], ids=str
)
def engine(request):
    return request.param


@pytest.fixture(params=ON_GPU, ids=str)
def gpu(request):
    return request.param
