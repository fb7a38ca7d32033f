"""A `@kernel` on each library's tensors, in graphs, and under `torch.compile`."""

import runpy

import numpy as np
import pytest

from dispatcher import InputError
from tests.authoring.helpers import EXAMPLES, on, probe
from tests.conftest import GPU

torch = pytest.importorskip("torch")

SOURCE = """__global__ void probe(float a, const float* x, float* partial, int n, int blocks) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(&partial[blockIdx.x], a * x[i]);
}"""


def sums(target):
    return probe(
        SOURCE,
        target,
        "(),(n)->(blocks)",
        lambda a, x: a * np.add.reduceat(x, np.arange(0, len(x), 128)),
        out_sizes={"blocks": lambda n: (n + 127) // 128},
        grid=lambda blocks: blocks,
        zero_outputs=True,
    )


@pytest.mark.parametrize("target", ["emu", GPU])
def test_torch_compile_takes_new_sizes_and_numbers_in_one_graph(target):
    from dispatcher.torch import Operator

    operator, graphs = Operator(sums(target), target), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda a, x: operator(a, x + 1) * 2, backend=backend, fullgraph=True, dynamic=True
    )
    for a, n in ((3, 300), (5, 700)):
        x = torch.ones(n, device="cpu" if target == "emu" else "cuda")
        assert compiled(a, x).tolist() == [4 * a * 128] * (n // 128) + [4 * a * (n % 128)]
    assert len(graphs) == 1


def test_a_graph_replays_it(gpu_torch, gpu_target):
    made, x, graph = sums(gpu_target), torch.ones(256, device="cuda"), torch.cuda.CUDAGraph()
    made.prepare(0.5, x)
    with torch.cuda.graph(graph):
        out = made(0.5, x)
    for value in (2, 4):
        x.fill_(value)
        graph.replay()
        assert out.tolist() == [64 * value] * 2
    with pytest.raises(InputError, match="a is a tensor on a device"):
        made(x[0], x)


def test_inductor_compiles_around_it(gpu_torch, gpu_target):
    from dispatcher.torch import Operator

    made = on(gpu_target, runpy.run_path(str(EXAMPLES / "bias_gelu.py"))["bias_gelu"])
    x, bias = torch.randn(40, 64, device="cuda").bfloat16().T, torch.randn(40, device="cuda").bfloat16()
    operator = Operator(made)
    assert made.verify(torch.compile(lambda x: operator(x, bias), fullgraph=True)(x), x, bias)


def test_cupy_arrays(cupy, gpu_target):
    result = sums(gpu_target).run(2.0, cupy.arange(600, dtype=cupy.float32)[::2])
    assert isinstance(result.output, cupy.ndarray) and result.check and result.time_ms > 0
