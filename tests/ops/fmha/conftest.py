import pytest

from tests.ops.fmha.engine import EMULATED, ON_GPU


@pytest.fixture(params=[*EMULATED, *ON_GPU], ids=str)
def engine(request):
    return request.param


@pytest.fixture(params=ON_GPU, ids=str)
def gpu(request):
    return request.param
