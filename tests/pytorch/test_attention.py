"""`scaled_dot_product_attention` against PyTorch's own, in float64."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

from dispatcher import InputError, UnsupportedError
from dispatcher.torch import scaled_dot_product_attention as ours

D = 64


def normal(*shapes, device="cpu", dtype=torch.bfloat16):
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def assert_agrees(output, q, k, v, attn_mask=None, **options):
    wide = [x if x is None else x.cpu() for x in (q, k, v, attn_mask)]
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in wide]
    assert (output.dtype, output.device) == (q.dtype, q.device)
    torch.testing.assert_close(output.cpu().double(), theirs(*wide, **options), atol=0.015, rtol=0.01)


def test_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    parameters = inspect.signature(ours).parameters.values()
    assert [p.name for p in parameters] == [a.name for a in schema]
    assert [p.default for p in parameters][3:] == [a.default_value for a in schema][3:]


def test_importing_dispatcher_leaves_torch_alone():
    code = "import sys, dispatcher as d; d.setup_dispatcher({'op': 'rope'}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (5, 90), (90, 5), (1, 33)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.2}])
def test_lengths_and_options(device, queries, keys, options):
    q, k, v = normal((2, 4, queries, D), (2, 2, keys, D), (2, 2, keys, D), device=device)
    assert_agrees(ours(q, k, v, enable_gqa=True, **options), q, k, v, enable_gqa=True, **options)


def test_float16_with_another_value_size(one_device):
    q, k, v = normal((1, 2, 9, 40), (1, 2, 20, 40), (1, 2, 20, 24), device=one_device, dtype=torch.float16)
    assert_agrees(ours(q, k, v), q, k, v)


@pytest.mark.parametrize("shape", [(9, 20), (2, 1, 1, 20), (3, 9, 20), (2, 3, 9, 20)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
def test_masks(one_device, shape, dtype):
    q, k, v = normal((2, 3, 9, D), (2, 3, 20, D), (2, 3, 20, D), device=one_device)
    mask = torch.randn(shape, device=one_device)
    mask = mask > -0.5 if dtype == torch.bool else mask.masked_fill(mask < -0.5, -torch.inf).to(dtype)
    assert_agrees(ours(q, k, v, mask), q, k, v, mask)


def test_hidden_rows(one_device):
    """A row hidden by False or -inf is zero. The lowest finite number hides nothing from a whole row."""
    q, k, v = normal(*[(1, 2, 9, D)] * 3, device=one_device)
    visible = torch.ones(9, 9, dtype=torch.bool, device=one_device).tril(-1)
    zeros = torch.zeros(9, 9, dtype=q.dtype, device=one_device)
    for mask in (visible, zeros.masked_fill(~visible, -torch.inf)):
        assert not ours(q, k, v, mask)[:, :, 0].any()
    lowest = zeros.masked_fill(~visible, torch.finfo(q.dtype).min)
    assert_agrees(ours(q, k, v, lowest), q, k, v, lowest)


def test_mask_and_is_causal_combine(one_device):
    q, k, v = normal(*[(1, 2, 9, D)] * 3, device=one_device)
    mask = torch.rand(9, 9, device=one_device) > 0.3
    assert_agrees(ours(q, k, v, mask, is_causal=True), q, k, v, mask.tril())


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 11)])
def test_causal_bias(one_device, bias, diagonal):
    q, k, v = normal((1, 2, 9, D), (1, 2, 20, D), (1, 2, 20, D), device=one_device)
    assert_agrees(ours(q, k, v, bias(9, 20)), q, k, v, torch.ones(9, 20, dtype=torch.bool).tril(diagonal))


def test_a_causal_bias_of_another_size_than_the_scores(one_device):
    q, k, v = normal((1, 2, 5, D), (1, 2, 7, D), (1, 2, 7, D), device=one_device)
    for bias in (causal_lower_right(5, 5), causal_upper_left(3, 9)):
        torch.testing.assert_close(ours(q, k, v, bias), theirs(q, k, v, bias), atol=0.03, rtol=0.02)
    with pytest.raises(InputError, match=r"causal_lower_right\(3, 7\); expected the scores' shape, \(5, 7\)"):
        ours(q, k, v, causal_lower_right(3, 7))


@pytest.mark.parametrize(
    ("q", "k", "v", "gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), False),
        ((2, 3, 2), (3, 1), (2, 1, 2), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 1), (2, 4), (2, 4), False),
        ((1, 4), (2, 4), (), False),
        ((2, 12), (2, 2), (2, 3), True),
        ((3, 2, 4), (1, 2), (3, 1, 2), True),
        ((0, 2), (0, 2), (0, 2), False),
    ],
)
def test_leading_axes_broadcast(one_device, q, k, v, gqa):
    q, k, v = normal((*q, 9, D), (*k, 20, D), (*v, 20, D), device=one_device)
    for mask in (None, torch.rand(*q.shape[:-2], 1, 20, device=one_device) > 0.3):
        assert_agrees(ours(q, k, v, mask, enable_gqa=gqa), q, k, v, mask, enable_gqa=gqa)


def test_output_follows_the_querys_memory(one_device):
    (qkv,) = normal((2, 9, 3, 4, D), device=one_device)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    output = ours(q, k, v)
    assert output.transpose(1, 2).is_contiguous()
    assert_agrees(output, q, k, v)
    assert ours(q.contiguous(), k, v).is_contiguous()
    assert ours(q[:, :1].expand_as(q), k, v).is_contiguous()


def test_autocast(one_device):
    q, k, v = normal(*[(1, 2, 9, D)] * 3, device=one_device, dtype=torch.float32)
    with torch.autocast(one_device, torch.bfloat16):
        output = ours(q, k, v)
        with pytest.raises(InputError, match="float64"):  # Which PyTorch's autocast leaves alone too.
            ours(q.double(), k.double(), v.double())
        with pytest.raises(InputError, match="attn_mask is a list"):
            ours(q, k, v, [True])
    assert_agrees(output, q.bfloat16(), k.bfloat16(), v.bfloat16())


def test_autocast_casts_a_float32_mask(one_device):
    q, k, v = normal(*[(1, 2, 9, D)] * 3, device=one_device, dtype=torch.float32)
    mask = torch.randn(9, 9, device=one_device) + 4000  # Which float16 rounds to even numbers.
    mask[1] = -1e9
    with torch.autocast(one_device, torch.float16):
        output = ours(q, k, v, mask)
    with torch.autocast("cpu", torch.float16):
        expected = theirs(*[x.cpu() for x in (q, k, v, mask)])
    assert not expected[:, :, 1].any()
    torch.testing.assert_close(output.cpu(), expected, atol=0.01, rtol=0.01)


def test_the_target_is_read_at_each_call(monkeypatch):
    (q,) = normal((1, 2, 9, D))
    ours(q, q, q)
    monkeypatch.setenv("DISPATCHER_TARGET", "nowhere")
    for tensor in (q, q[0]):
        with pytest.raises(InputError, match="DISPATCHER_TARGET: unknown backend 'nowhere'"):
            ours(tensor, tensor, tensor)


Q, K = normal((2, 4, 9, D), (2, 2, 9, D))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((Q, Q, Q), {"dropout_p": -0.1}, InputError, "dropout_p is -0.1"),
        ((Q, Q, Q), {"is_causal": "no"}, InputError, "are 'no' and False; expected two bools"),
        ((Q.double(),) * 3, {}, InputError, "query has dtype torch.float64"),
        ((Q, Q.half(), Q), {}, InputError, "k has dtype float16"),
        ((Q, K, K), {}, InputError, "enable_gqa=True"),
        ((Q, Q[:, :3], Q[:, :3]), {"enable_gqa": True}, InputError, "4 heads and k has 3"),
        ((K, Q, Q), {"enable_gqa": True}, InputError, "heads"),
        ((Q[0, 0, 0],) * 3, {}, InputError, "at least 2 axes"),
        ((Q, Q, Q[:, :, :5]), {}, InputError, "v has shape"),
        ((Q.repeat(1, 1, 1, 5),) * 3, {}, UnsupportedError, "head size 320"),
        ((Q, Q, Q, torch.zeros(9, 8)), {}, InputError, "broadcasts"),
        ((Q[0], Q[0], Q[0], torch.zeros(2, 4, 9, 9)), {}, InputError, "attn_mask has shape"),
        ((Q, Q, Q, torch.zeros(9, 9, dtype=torch.int64)), {}, InputError, "dtype int64"),
        ((Q.float().numpy(), Q, Q), {}, InputError, "ndarray, Tensor, Tensor"),
    ],
)
def test_refusals(arguments, options, error, message):
    with pytest.raises(error, match=message):
        ours(*arguments, **options)


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("leading", [(2, 4), (8,)])
def test_no_gradient_goes_missing(index, leading):
    tensors = normal(*[(*leading, 9, D)] * 3, (9, 9))
    expected = ours(*tensors)
    with forward_ad.dual_level(), pytest.raises(InputError, match="forward-mode gradient"):
        ours(*[forward_ad.make_dual(x, x) if i == index else x for i, x in enumerate(tensors)])
    tensors[index].requires_grad_()
    for function in (ours, torch.ops.dispatcher.scaled_dot_product_attention):
        options = () if function is ours else ("no", None, False)
        assert function(*tensors, *options).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(ours(*tensors), expected)


def test_meta_tensors():
    output = ours(Q.to("meta"), K.to("meta"), K[..., :8].to("meta"), enable_gqa=True)
    assert (output.shape, output.device.type) == ((2, 4, 9, 8), "meta")
