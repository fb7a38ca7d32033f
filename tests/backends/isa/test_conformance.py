import pytest

from dispatcher.testing import KernelBackendConformance


class TestIsa(KernelBackendConformance):
    configs = ({"op": "reduce", "data_type": "fp32", "function": "softmax"},)

    @pytest.fixture(params=["isa:gfx942", "isa:gfx1201"])
    def target(self, request):
        return request.param
