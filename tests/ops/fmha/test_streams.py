"""Scratch memory, which holds the parts of split keys and the schedule's counter, on a real GPU."""

import pytest

from dispatcher import FmhaKernelConfig, setup_dispatcher
from tests.ops.fmha.inputs import sample

CALLS = {
    "decode": {"seqlen_q": 1, "seqlen_k": 4000, "seqlens_k": [4000, 1700], "nhead_q": 8, "nhead_k": 2},
    "prefill": {"seqlen_q": 700, "batch": 5, "nhead_q": 12, "nhead_k": 3},
}


@pytest.fixture
def fmha():
    return setup_dispatcher(FmhaKernelConfig(hdim_q=64, lse=True, mask="bottom_right"))


def tensors(torch, fmha, call, seed):
    return {name: torch.from_numpy(x).cuda() for name, x in sample(fmha.config, seed, **CALLS[call]).items()}


@pytest.mark.parametrize("call", CALLS)
def test_replays_follow_new_inputs(gpu_torch, fmha, call):
    torch = gpu_torch
    static = tensors(torch, fmha, call, 0)
    fmha.prepare(**static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = fmha(**static)
    for seed in (1, 2, 3):
        fresh = tensors(torch, fmha, call, seed)
        if "seqlens_k" in fresh:
            fresh["seqlens_k"] -= 500 * seed
        expected = fmha.run(**fresh)  # It takes scratch memory of its own, and gives it back.
        for name, tensor in fresh.items():
            static[name].copy_(tensor)
        graph.replay()
        assert torch.equal(out, expected.output) and torch.equal(lse, expected.lse)


@pytest.mark.parametrize("call", CALLS)
def test_streams_do_not_share_scratch_memory(gpu_torch, fmha, call):
    torch = gpu_torch
    streams = [torch.cuda.Stream() for _ in range(4)]
    inputs = [tensors(torch, fmha, call, seed) for seed in range(len(streams))]
    expected = [fmha.run(**own).output for own in inputs]
    torch.cuda.synchronize()
    results = []
    for _ in range(25):
        for stream, own, right in zip(streams, inputs, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((fmha(**own)[0], right))
    torch.cuda.synchronize()
    assert all(torch.equal(out, right) for out, right in results)
