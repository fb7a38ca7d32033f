"""Where tokens repeat, a head has few independent roundings, so its error over that of PyTorch is luck.

So the errors are compared over many heads, each a draw of its own. `pytest -s` prints the figures.
"""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dispatcher.torch import scaled_dot_product_attention

HEADS, LENGTH, SIZE = 256, 512, 64
TOKENS = {
    "all different": lambda i: i,
    "nine in ten alike": lambda i: i * (i % 10 == 0),
    "three in turn": lambda i: i % 3,
    "two runs": lambda i: i * 2 // len(i),
}
PEERS = {
    torch.bfloat16: (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION),
    torch.float32: (SDPBackend.EFFICIENT_ATTENTION,),
}


def plain(q, k, v, is_causal):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1) & is_causal
    return (q @ k.mT * SIZE**-0.5).masked_fill(hidden, -torch.inf).softmax(3) @ v


def gradients(attention, tensors, causal):
    *leaves, dout = (x.detach().requires_grad_() for x in tensors)
    return torch.cat(torch.autograd.grad(attention(*leaves, is_causal=causal), leaves, dout))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", PEERS, ids=str)
@pytest.mark.parametrize("tokens", TOKENS)
def test_each_whole_gradient_is_within_twice_the_error_of_pytorch(tokens, dtype, monkeypatch):
    monkeypatch.setenv("DISPATCHER_TARGET", "emu:sm_90")
    torch.manual_seed(0)
    tensors = torch.randn(4, 1, 32, 256, SIZE, dtype=dtype)[:, :, :, TOKENS[tokens](torch.arange(256))]
    for causal in (False, True):
        exact = gradients(plain, tensors.double(), causal)
        ours, unfused = (
            (gradients(attention, tensors, causal) - exact).abs().amax((1, 2, 3))
            for attention in (scaled_dot_product_attention, plain)
        )
        print(f"{tokens}, {dtype}, causal={causal}: at most {(ours / unfused).max():.2f}")
        assert (ours <= 2 * unfused).all()


@pytest.mark.parametrize("dtype", PEERS, ids=str)
@pytest.mark.parametrize("tokens", TOKENS)
def test_repeated_tokens_cost_no_more_than_in_other_fused_kernels(tokens, dtype, gpu):
    drawn = torch.randn(4, 1, HEADS, LENGTH, SIZE, dtype=dtype, device=gpu)
    tensors = drawn[:, :, :, TOKENS[tokens](torch.arange(LENGTH, device=gpu))]
    exact = [gradients(plain, tensors.double(), causal) for causal in (False, True)]

    def errors(attention):
        """The largest of each gradient in each head, with and without a mask."""
        off = [gradients(attention, tensors, causal) - exact[causal] for causal in (False, True)]
        return torch.cat(off, 1).abs().amax((2, 3))

    unfused = errors(plain)
    ratios = {"ours": errors(scaled_dot_product_attention) / unfused}
    for backend in PEERS[dtype]:
        with sdpa_kernel(backend):
            ratios[backend.name] = errors(torch.nn.functional.scaled_dot_product_attention) / unfused
    for name, ratio in ratios.items():
        medians, worst = (
            " ".join(f"{x:.2f}" for x in each) for each in (ratio.quantile(0.5, 1), ratio.amax(1))
        )
        beyond = (ratio.amax(0) > 2).double().mean()
        print(f"{tokens}, {dtype}, {name}: dq dk dv, median {medians}, worst {worst}; {beyond:.1%} beyond 2")
    ours, *peers = (ratio.quantile(0.95, 1) for ratio in ratios.values())
    assert (ours <= torch.clamp(1.25 * peers[0], min=2)).all()
