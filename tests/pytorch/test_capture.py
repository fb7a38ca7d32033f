import pytest
import torch

from dispatcher import RopeConfig, capture
from dispatcher.torch import Operator, scaled_dot_product_attention
from dispatcher.validation.suite import Suite
from tests.support import to_host


def layer(rope, x):
    q = rope(x * 2, inplace=True).transpose(1, 2)
    return scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.3)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_drop_ins_are_captured_compiled_or_not(one_device, backend, tmp_path):
    rope, x = Operator(RopeConfig(hdim=64)), torch.randn(1, 9, 2, 64, device=one_device).half()
    function = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    expected = function(rope, x)
    with capture(tmp_path) as calls:
        assert torch.equal(function(rope, x), expected)

    turned, attended = Suite(calls.suite)
    assert (turned.inputs.values["q"] == to_host(x * 2)).all()
    assert (attended.config.mask, attended.inputs.values["scale"]) == ("top_left", 0.3)
    assert attended.inputs.layouts["out"].strides == expected.stride()


def test_a_cuda_graph_survives_a_capture_and_is_named(gpu, gpu_torch, tmp_path):
    rope, x = Operator(RopeConfig(hdim=64)), torch.randn(1, 9, 2, 64, device=gpu).half()
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(RuntimeWarning, match="while a graph was captured"), capture(tmp_path) as calls:
        expected = layer(rope, x)
        with torch.cuda.graph(graph):
            output = layer(rope, x)
        graph.replay()
    assert torch.equal(output, expected)
    assert (calls.cases, calls.left_out.total()) == (2, 2)
