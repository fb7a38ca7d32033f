"""Gradients through `Operator` and `scaled_dot_product_attention`, against PyTorch's in float64."""

import pytest
import torch
from torch.nn.functional import rms_norm
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from dispatcher import FmhaKernelConfig, InputError, ReduceConfig, RopeConfig, UnsupportedError, fn
from dispatcher.torch import Operator
from dispatcher.torch import scaled_dot_product_attention as ours

D = 64


def leaves(*shapes, device="cpu", dtype=torch.bfloat16):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def gradients(function, tensors):
    """Of the outputs' products with fixed random numbers."""
    outputs, generator = function(*tensors), torch.Generator().manual_seed(1)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    return [*outputs, *torch.autograd.grad(outputs, tensors, weights)]


def assert_agrees(function, plain, tensors, limit=0.01):
    wide = [x.detach().cpu().double().requires_grad_() for x in tensors]
    for got, wanted in zip(gradients(function, tensors), gradients(plain, wide), strict=True):
        assert got.shape == wanted.shape
        assert (got.cpu() - wanted).norm() <= limit * wanted.norm()


def turned(x):
    """RoPE of style "half", on [batch, heads, tokens, D]."""
    angles = torch.outer(torch.arange(x.shape[2]), 1e4 ** (-torch.arange(D // 2) / (D // 2))).repeat(1, 2)
    return x * angles.cos() + torch.cat((-x[..., D // 2 :], x[..., : D // 2]), -1) * angles.sin()


def layers():
    """Each op once: ours, and PyTorch's."""
    norm = Operator(ReduceConfig(data_type="bf16", function="rmsnorm"))
    rope = Operator(RopeConfig(data_type="bf16", hdim=D, style="half", layout="bhsd"))
    attention = Operator(FmhaKernelConfig(data_type="bf16", hdim_q=D, mask="top_left"))

    def layer(q, k, v, gain):
        q, k = rope(norm(q, gain, eps=0.5), k)
        return attention(q, k, v) + ours(q, k, v, is_causal=True, enable_gqa=True)

    def plain(q, k, v, gain):
        return 2 * sdpa(turned(rms_norm(q, [D], gain, 0.5)), turned(k), v, is_causal=True, enable_gqa=True)

    return layer, plain


def layer_inputs(device, length=37, dtype=torch.bfloat16):
    return leaves((2, 4, length, D), (2, 2, length, D), (2, 2, length, D), (D,), device=device, dtype=dtype)


MODES = {
    "eager": lambda f: f,
    "compiled": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "dynamic": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager", dynamic=True),
    "inductor": lambda f: torch.compile(f, fullgraph=True),
    "checkpoint": lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False),
}
EACH_MODE = [
    pytest.param(name, marks=[pytest.mark.sweep] * (name in ("dynamic", "inductor"))) for name in MODES
]


@pytest.mark.parametrize("mode", EACH_MODE)
def test_a_layer_of_each_op(mode):
    layer, plain = layers()
    layer = MODES[mode](layer)
    for length in (37, 20):
        assert_agrees(layer, plain, layer_inputs("cpu", length), 0.015)


@pytest.mark.parametrize("mode", ["eager", "inductor"])
def test_a_layer_on_the_gpu(mode, gpu):
    layer, plain = layers()
    assert_agrees(MODES[mode](layer), plain, layer_inputs(gpu), 0.015)


@pytest.mark.parametrize("mode", EACH_MODE[:2])
def test_autocast_gives_float32_leaves_their_gradients(mode):
    layer, plain = layers()
    tensors = layer_inputs("cpu", dtype=torch.float32)
    assert_agrees(torch.autocast("cpu", torch.bfloat16)(MODES[mode](layer)), plain, tensors, 0.015)
    with pytest.raises(InputError, match="float32"):
        layer(*tensors)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 4, 9, D), (2, 4, 21, D), (2, 4, 21, D), (4, 1, 21)],
        [(3, 2, 2, 9, D), (2, 1, 21, D), (21, D), (2, 1, 9, 21)],
    ],
)
@pytest.mark.one_in(2, start=1)
def test_a_mask_and_broadcast_tensors_get_gradients(shapes):
    assert_agrees(ours, sdpa, leaves(*shapes))


@pytest.mark.sweep
def test_float32_keeps_its_accuracy():
    assert_agrees(ours, sdpa, leaves(*[(1, 2, 37, D)] * 3, dtype=torch.float32), 1e-5)


def test_token_major_tensors_keep_their_order():
    def transposed(function):
        return lambda *x: function(*(each.transpose(1, 2) for each in x), is_causal=True).transpose(1, 2)

    tensors = leaves(*[(2, 9, 4, D)] * 3)
    assert_agrees(transposed(ours), transposed(sdpa), tensors)
    assert all(each.is_contiguous() for each in gradients(transposed(ours), tensors))


@pytest.mark.sweep
def test_sinks_the_lse_and_a_score_mod_as_it_was_when_the_config_was_made():
    factor = 2.0
    config = FmhaKernelConfig(
        data_type="bf16", hdim_q=D, lse=True, score_mod=lambda s, b, h, i, j: factor * fn.tanh(s)
    )
    attention, factor = Operator(config), 5.0

    def plain(q, k, v, sinks):
        scores = 2.0 * (q @ k.mT / 8).tanh()
        lse = torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
        return (scores - lse[..., None]).exp() @ v, lse

    assert_agrees(lambda q, k, v, s: attention(q, k, v, sinks=s), plain, leaves(*[(1, 2, 9, D)] * 3, (2,)))


@pytest.mark.sweep
def test_a_row_function_with_a_learned_scalar():
    entropy = Operator(ReduceConfig(data_type="fp32", function=lambda x, t: fn.log(fn.sum(fn.exp(x / t)))))
    tensors = [*leaves((3, 5, 40), dtype=torch.float32), torch.tensor(1.5, requires_grad=True)]
    assert_agrees(entropy, lambda x, t: (x / t).logsumexp(-1), tensors, 1e-5)


def test_a_traced_or_exported_call_stays_differentiable():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return ours(q, k, v, is_causal=True)

    tensors = tuple(leaves(*[(1, 2, 9, D)] * 3))
    exported = torch.export.export(Attention(), tuple(x.detach() for x in tensors)).module()
    for function in (exported, torch.jit.trace(Attention(), tensors)):
        assert_agrees(function, lambda *x: sdpa(*x, is_causal=True), tensors)


def test_a_gradient_that_we_do_not_give_is_an_error():
    attention = Operator(FmhaKernelConfig(data_type="bf16", hdim_q=D))
    rope = Operator(RopeConfig(data_type="bf16", hdim=D))
    (q,), (slopes, scale, rates) = leaves((1, 2, 2, D)), leaves((2,), (), (D // 2,), dtype=torch.float32)
    pages = {"block_table": torch.zeros(1, 1).int(), "seqlens_k": torch.ones(1).int()}
    calls = {
        "alibi_slopes.*fmha": lambda: attention(q, q, q, alibi_slopes=slopes),
        "scale.*fmha": lambda: attention(*[q.detach()] * 3, scale=scale),
        "paged cache": lambda: attention(q, q, q, **pages),
        "inv_freq.*rope": lambda: rope(q, inv_freq=rates),
        "in place": lambda: rope(q * 1, inplace=True),
        "dispatcher.torch.Operator": lambda: rope.dispatcher(q),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


def test_a_second_derivative_is_an_error():
    tensors = layer_inputs("cpu")
    first, *_ = torch.autograd.grad(layers()[0](*tensors).sum(), tensors, create_graph=True)
    with pytest.raises(UnsupportedError, match="second derivative"):
        (first.square().sum() + tensors[0].sum()).backward()


def test_a_saved_tensor_that_was_overwritten_is_an_error():
    q, k, v, _ = layer_inputs("cpu")
    output = ours(q, k, v, is_causal=True, enable_gqa=True)
    with pytest.raises(RuntimeError, match="modified"):
        output.mul_(2).sum().backward()


def test_a_numpy_operand_may_change_after_the_forward_pass():
    rope, (q,) = Operator(RopeConfig(data_type="bf16", hdim=D)), leaves((1, 5, 2, D))
    positions = torch.arange(5).numpy()
    loss = rope(q, positions=positions).sum()
    positions += 7
    assert torch.equal(torch.autograd.grad(loss, q)[0], torch.autograd.grad(rope(q).sum(), q)[0])


def test_pytorchs_deterministic_mode_reaches_the_backward_pass(monkeypatch):
    q, k, v, _ = layer_inputs("cpu")
    for wanted in (True, False):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda wanted=wanted: wanted)
        node = Operator(FmhaKernelConfig(data_type="bf16", hdim_q=D, mask="top_left"))(q, k, v).grad_fn
        assert node.passes.backward.config.deterministic is wanted


def test_deterministic_mode_counts_when_it_is_set_between_the_passes(monkeypatch):
    q, k, v, _ = layer_inputs("cpu")
    output, configs = ours(q, k, v, is_causal=True, enable_gqa=True), []
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(
        "dispatcher.torch.graph_ops._call", lambda backward, _: configs.append(backward.config) or [q, k, v]
    )
    output.sum().backward()
    assert [config.deterministic for config in configs] == [True]


def test_batched_gradients_are_an_error():
    q, k, v, _ = layer_inputs("cpu")
    output = ours(q, k, v, is_causal=True, enable_gqa=True)
    with pytest.raises(UnsupportedError, match="is_grads_batched"):
        torch.autograd.grad(output, q, output.expand(2, *output.shape), is_grads_batched=True)


def dropped(q, k, v):
    return ours(q, k, v, dropout_p=0.25)


@pytest.mark.parametrize("mode", EACH_MODE)
def test_dropout_follows_the_seed_and_both_passes_drop_the_same(mode):
    assert_drops_alike(mode, "cpu")


def test_checkpointing_repeats_dropout_on_the_gpu(gpu):
    assert_drops_alike("checkpoint", gpu)


def assert_drops_alike(mode, device):
    function, tensors = MODES[mode](dropped), leaves(*[(1, 2, D, D)] * 3, device=device)

    def seeded(*arguments):
        torch.manual_seed(5)
        return function(*arguments)

    identity = torch.eye(D).to(tensors[0]).repeat(1, 2, 1, 1).requires_grad_()
    kept = seeded(*tensors[:2], identity).cpu() != 0
    assert 0.72 < kept.double().mean() < 0.78
    assert not torch.equal(function(*tensors[:2], identity).cpu() != 0, kept)
    assert_agrees(seeded, lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * kept / 0.75) @ v, tensors)


def test_an_operator_draws_a_seed_unless_it_is_given_one():
    attention = Operator(FmhaKernelConfig(data_type="bf16", hdim_q=D, dropout=True))
    q = torch.randn(1, 2, 9, D).bfloat16()
    torch.manual_seed(5)
    first, second = (attention(q, q, q, dropout_p=0.25) for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(dropped(q, q, q), first) and not torch.equal(first, second)
    assert torch.equal(*(attention(q, q, q, dropout_p=0.25, dropout_seed=7) for _ in range(2)))


def test_a_cuda_graph_replays_both_passes_and_renews_dropout(gpu):
    (layer, _), tensors = layers(), layer_inputs(gpu)

    def step():
        noisy = dropped(tensors[1], tensors[1], tensors[2])
        grads = torch.autograd.grad(layer(*tensors).sum(), tensors)
        return *grads, noisy.detach(), *torch.autograd.grad(noisy.sum(), tensors[2])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    tensors[0].data.normal_()
    torch.manual_seed(5)
    graph.replay()
    first = [each.clone() for each in captured]
    graph.replay()
    assert not torch.equal(first[-1], captured[-1])
    torch.manual_seed(5)
    torch.testing.assert_close(first, list(step()), atol=0.02, rtol=0.02)
