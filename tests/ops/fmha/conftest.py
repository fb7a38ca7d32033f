import pytest

from tests.conftest import USUAL
from tests.ops.fmha.engine import ON_GPU, Engine


@pytest.fixture(params=[*map(Engine, USUAL), *ON_GPU], ids=str)
def engine(request):
    return request.param


@pytest.fixture(params=ON_GPU, ids=str)
def gpu(request):
    return request.param
