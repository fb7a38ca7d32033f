"""`dispatcher.flash_attn` against what the flash-attn 2.8 package says of its functions."""

import inspect

import pytest
import torch

from dispatcher import InputError, UnsupportedError, flash_attn
from dispatcher.flash_attn import flash_attn_func, flash_attn_varlen_func
from tests.conftest import GPU
from tests.pytorch.test_autograd import D, assert_agrees, gradients, leaves

DEFAULTS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
REQUIRED = {
    "flash_attn_func": "q k v",
    "flash_attn_kvpacked_func": "q kv",
    "flash_attn_qkvpacked_func": "qkv",
    "flash_attn_varlen_func": f"q k v {LENGTHS}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS}",
    "flash_attn_varlen_qkvpacked_func": "qkv cu_seqlens max_seqlen",
}


def plain(q, k, v, softmax_scale=D**-0.5, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * softmax_scale
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    left, right = (side if side >= 0 else 10**6 for side in window_size)
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    return torch.einsum("bhij,bjhd->bihd", scores.where(visible, -1e9).softmax(-1) * visible, v)


def offsets(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("name", REQUIRED)
def test_signatures_and_defaults(name):
    expected = dict.fromkeys(REQUIRED[name].split(), inspect.Parameter.empty) | DEFAULTS
    expected |= {"block_table": None} if name == "flash_attn_varlen_func" else {}
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert [(each.name, each.default) for each in parameters] == list(expected.items())


@pytest.mark.parametrize(("queries", "keys"), [(9, 21), (21, 9)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.2},
        {"window_size": (3, -1)},
        {"window_size": (-1, 2)},
        {"window_size": [4, 2], "causal": True},
        {"window_size": (0, 3)},
        pytest.param({"softcap": 1.5, "alibi_slopes": torch.rand(2, 4)}, marks=pytest.mark.sweep),
    ],
)
def test_meaning(queries, keys, options):
    tensors = leaves((2, queries, 4, D), (2, keys, 2, D), (2, keys, 2, D))
    assert_agrees(lambda *x: flash_attn_func(*x, **options), lambda *x: plain(*x, **options), tensors)


@pytest.mark.parametrize(
    ("compiled", "one_device"),
    [(False, "emu:gfx942"), (True, "emu:gfx942"), pytest.param(False, *GPU.values, marks=GPU.marks)],
    indirect=["one_device"],
)
def test_packed_sequences_are_each_alone(compiled, one_device):
    ends_q, ends_k = (0, 5, 5, 30), (0, 9, 12, 20)
    lengths = offsets(*ends_q, device=one_device), offsets(*ends_k, device=one_device), 25, 9

    def ours(q, k, v):
        return flash_attn_varlen_func(q, k, v, *lengths, causal=True)

    def each(q, k, v):
        parts = zip(
            q.tensor_split(ends_q[1:-1]), *(x.tensor_split(ends_k[1:-1]) for x in (k, v)), strict=True
        )
        return torch.cat([plain(*(x[None] for x in part), causal=True)[0] for part in parts])

    ours = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True) if compiled else ours
    assert_agrees(ours, each, leaves((30, 4, D), (20, 2, D), (20, 2, D), device=one_device))


def test_the_packed_forms_are_the_same_attention():
    ends, f = offsets(0, 9, 18), flash_attn
    forms = [
        lambda x: f.flash_attn_qkvpacked_func(x, 0.0, 0.2, True),
        lambda x: f.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], 0.0, 0.2, True),
        lambda x: f.flash_attn_varlen_qkvpacked_func(x.flatten(0, 1), ends, 9, 0.0, 0.2, True),
        lambda x: f.flash_attn_varlen_kvpacked_func(
            x[:, :, 0].flatten(0, 1),
            x[:, :, 1:].flatten(0, 1),
            ends,
            ends,
            9,
            torch.tensor(9),
            0.0,
            0.2,
            True,
        ),
    ]
    for form in forms:
        assert_agrees(
            lambda x, form=form: form(x).view(2, 9, 2, D),
            lambda x: plain(*x.unbind(2), 0.2, True),
            leaves((2, 9, 3, 2, D)),
        )


@torch.no_grad()
def test_a_paged_cache():
    q, k, v = leaves((3, 2, D), (2, 16, 2, D), (2, 16, 2, D))
    got = flash_attn_varlen_func(q, k, v, offsets(0, 3), offsets(0, 20), 3, 20, block_table=offsets([1, 0]))
    keys, values = (x.flip(0).flatten(0, 1)[None, :20].double() for x in (k, v))
    torch.testing.assert_close(got.double(), plain(q[None].double(), keys, values)[0], atol=0.02, rtol=0.01)


def test_the_lse_comes_with_return_attn_probs():
    q, k, v = leaves((1, 5, 2, D), (1, 3, 2, D), (1, 3, 2, D))
    output, lse, weights = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    last = torch.einsum("bhd,bjhd->bhj", q[:, -1].float(), k.float()).div(8).logsumexp(-1)
    torch.testing.assert_close(lse[..., -1], last)
    assert lse[..., :2].isposinf().all() and not output[:, :2].any() and not weights.numel()


def test_deterministic_gives_the_same_bits(one_device):
    tensors = leaves(*[(1, 300 if one_device == "cpu" else 2000, 1, D)] * 3, device=one_device)
    runs = [gradients(lambda *x: flash_attn_func(*x, deterministic=True), tensors) for _ in range(2)]
    assert runs[0][0].grad_fn.passes.backward.config.deterministic
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: flash_attn_func(q, q, q, 0.1, return_attn_probs=True), UnsupportedError, "weights"),
        (lambda q: flash_attn_func(q, q, q, 1.5), InputError, "dropout_p is 1.5"),
        (lambda q: flash_attn_func(q, q, q, window_size=(None, 4)), InputError, "window_size is"),
        (lambda q: flash_attn_func(q, q, q, softcap=None), InputError, "softcap is None"),
        (lambda q: flash_attn_func(q[0], q, q), InputError, r"expected \[batch, seqlen, heads"),
        (lambda q: flash_attn_func(q, None, q), InputError, "k is no PyTorch tensor"),
        (lambda q: flash_attn.flash_attn_qkvpacked_func(q[None]), InputError, "expected 3 before"),
        (lambda q: flash_attn_varlen_func(*q[[0, 0, 0]], None, None, 9, 9), InputError, "cu_seqlens_q"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(*leaves((1, 9, 2, D)))
