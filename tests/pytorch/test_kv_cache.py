"""`flash_attn_with_kvcache` against flash-attn's description of it, and the append in compiled code."""

import inspect

import pytest
import torch

from dispatcher import FmhaKernelConfig, InputError, KvAppendConfig
from dispatcher.flash_attn import flash_attn_with_kvcache
from dispatcher.ops.fmha.op import FmhaOp
from dispatcher.ops.kv_append.op import KvAppendOp
from dispatcher.torch import Operator
from tests.pytorch.test_flash_attn import D, offsets, plain
from tests.pytorch.test_graphs import assert_same, compiled, normal

ROOM, PAIRS = 24, 16


def test_signature_and_defaults():
    tensors = (
        "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale"
    )
    expected = dict.fromkeys(["q", "k_cache", "v_cache"], inspect.Parameter.empty) | dict.fromkeys(
        tensors.split()
    )
    expected |= {"causal": False, "window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True}
    expected |= {"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False}
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert [(each.name, each.default) for each in parameters] == list(expected.items())


def turned(x, positions, given):
    if "rotary_cos" not in given:
        return x
    cos, sin = (given[name][positions, None].float() for name in ("rotary_cos", "rotary_sin"))
    pairs = torch.arange(PAIRS)
    a, b = (2 * pairs, 2 * pairs + 1) if given.get("rotary_interleaved", True) else (pairs, pairs + PAIRS)
    result = x.clone()
    result[..., a], result[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return result


def one_by_one(given):
    """The output and both caches, in float32."""
    q, k_cache, v_cache = (given[name].float() for name in ("q", "k_cache", "v_cache"))
    options = {
        name: given[name] for name in ("causal", "window_size", "softcap", "softmax_scale") if name in given
    }
    outputs = []
    for b in range(len(q)):
        keys = torch.arange(ROOM)
        pages = given["block_table"][b].long() if "block_table" in given else None
        page = (
            pages[keys // 8]
            if pages is not None
            else given.get("cache_batch_idx", torch.arange(9))[b].expand(ROOM)
        )
        row = keys % k_cache.shape[1]
        length = int(torch.as_tensor(given.get("cache_seqlens", ROOM)).expand(len(q))[b])
        advances = "causal" in options or 0 <= options.get("window_size", [-1])[0] < ROOM
        query = turned(q[b], length + torch.arange(q.shape[1]) * advances, given)
        if "k" in given:
            new = keys[length : (length := length + given["k"].shape[1])]
            k_cache[page[new], row[new]] = turned(given["k"][b].float(), new, given)
            v_cache[page[new], row[new]] = given["v"][b].float()
        seen = keys[given.get("cache_leftpad", [0, 0])[b] : length]
        tensors = query, k_cache[page[seen], row[seen]], v_cache[page[seen], row[seen]]
        outputs.append(plain(*(x[None] for x in tensors), alibi_slopes=given.get("alibi_slopes"), **options))
    return torch.cat(outputs), k_cache, v_cache


def arguments(queries=1, keys=1, paged=False, rotary=True, **others):
    given = {"q": normal(2, queries, 4, D), "cache_seqlens": offsets(17, 6)}
    given |= {name: normal(*((7, 8) if paged else (3, ROOM)), 2, D) for name in ("k_cache", "v_cache")}
    if keys:
        given |= {"k": normal(2, keys, 2, D), "v": normal(2, keys, 2, D)}
    if keys and rotary:
        angles = torch.rand(ROOM, PAIRS) * 6
        given |= {"rotary_cos": angles.cos().bfloat16(), "rotary_sin": angles.sin().bfloat16()}
    if paged:
        given["block_table"] = offsets([5, 0, 3], [6, 2, 1])
    return {name: value for name, value in (given | others).items() if value is not None}


def copied(given, device):
    return {name: x.to(device, copy=True) if torch.is_tensor(x) else x for name, x in given.items()}


CASES = {
    "decode": {},
    "paged": {"paged": True, "queries": 3, "keys": 3, "causal": True, "rotary_interleaved": False},
    "queries at one position": {"queries": 3, "keys": 3, "cache_seqlens": 5},
    "a window as wide as the cache": {"queries": 3, "keys": 3, "window_size": (ROOM, -1)},
    "fewer keys than queries": {"queries": 4, "keys": 2, "window_size": (7, 1), "softcap": 3.0},
    "batch index and padding": {
        "cache_batch_idx": offsets(2, 0),
        "cache_leftpad": offsets(9, 2),
        "causal": True,
    },
    "no rotation": {
        "rotary": False,
        "softmax_scale": 0.3,
        "alibi_slopes": torch.arange(4) / 8,
        "num_splits": 2,
    },
    "nothing new": {"keys": 0},
    "full pages": {"keys": 0, "paged": True, "cache_seqlens": None},
}


@pytest.mark.one_in(len(CASES))
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_means_what_flash_attn_says(one_device, case):
    given = arguments(**case)
    there = copied(given, one_device)
    got = flash_attn_with_kvcache(**there), there["k_cache"], there["v_cache"]
    for each, expected, tolerance in zip(got, one_by_one(given), (0.03, 0, 0), strict=True):
        torch.testing.assert_close(each.float().cpu(), expected, rtol=2**-8, atol=tolerance + 1e-6)
    assert all(there[name].cpu().equal(given[name]) for name in given.keys() & {"q", "k"})


def test_a_negative_length_shows_nothing_of_the_cache(one_device, monkeypatch):
    for op in (FmhaOp, KvAppendOp):  # As for tensors on a GPU.
        monkeypatch.setattr(op, "check_values", lambda *_: None)
        monkeypatch.setattr(op, "work_of_values", lambda op, call, _: op.work(call))
    given = arguments(queries=3, keys=3, rotary=False, cache_seqlens=offsets(-1, 6))
    there = copied(given, one_device)
    out = flash_attn_with_kvcache(**there)
    assert out[0].isnan().all() and out[1].isfinite().all()
    assert there["k_cache"][0].cpu().equal(given["k_cache"][0])


@pytest.mark.sweep
def test_the_lse_is_infinite_where_no_key_is_seen():
    _, lse = flash_attn_with_kvcache(
        **arguments(keys=0, cache_seqlens=offsets(0, 5)), return_softmax_lse=True
    )
    assert lse.shape == (2, 4, 1) and lse[0].isposinf().all() and lse[1].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": None}, "without cache_seqlens"),
        ({"cache_seqlens": offsets(24, 1)}, "is 25; expected 1 to 24"),
        ({"k_cache": torch.zeros(2, 8, 2, D)}, "k_cache has dtype torch.float32; expected q's"),
        ({"cache_seqlens": torch.tensor([3, 4])}, "cache_seqlens is no int32 tensor"),
        ({"cache_leftpad": offsets(1)}, r"cache_leftpad has shape \(1,\); expected \[2\]"),
        ({"v": None}, "v is no PyTorch tensor"),
        ({"k": None, "v": None}, "came without k and v"),
        ({"rotary_sin": None}, "rotary_sin is no table"),
        ({"paged": True, "cache_batch_idx": offsets(0, 1)}, "both say where the keys are"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises(InputError, match=message):
        flash_attn_with_kvcache(**arguments(**change))


@pytest.mark.one_in(3, start=3)
@pytest.mark.parametrize("case", ["decode", "paged", "queries at one position"])
def test_compiled(one_device, case):
    given = arguments(**CASES[case])
    eager, traced = copied(given, one_device), copied(given, one_device)
    function = compiled(flash_attn_with_kvcache, one_device, dynamic=case == "paged")
    assert_same(function(**traced), flash_attn_with_kvcache(**eager))
    assert_same(
        [traced[name] for name in ("k_cache", "v_cache")], [eager[name] for name in ("k_cache", "v_cache")]
    )


def fp8_step():
    fields = {"data_type": "bf16", "kv_data_type": "fp8", "layout": "bshd"}
    append = Operator(KvAppendConfig(hdim=D, **fields))
    attend = Operator(FmhaKernelConfig(hdim_q=D, mask="bottom_right", **fields))

    def step(q, k, v, k_cache, v_cache, cache_seqlens, block_table, inplace=False):
        cache = {"seqlens_k": cache_seqlens, "block_table": block_table, "k_scale": 0.05}
        return attend(*append(q, k, v, k_cache, v_cache, **cache, inplace=inplace), **cache)

    given = arguments(paged=True, rotary=False)
    return step, given | {name: given[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}


def as_bytes(given):
    return [given[name].view(torch.uint8) for name in ("q", "k_cache", "v_cache")]


@pytest.mark.one_in(2, start=2)
@pytest.mark.parametrize("inplace", [False, True])
def test_a_compiled_step_writes_the_callers_cache(one_device, inplace):
    step, given = fp8_step()
    eager, traced = copied(given, one_device), copied(given, one_device)
    assert_same(
        compiled(step, one_device, dynamic=True)(**traced, inplace=inplace), step(**eager, inplace=inplace)
    )
    assert_same(as_bytes(traced), as_bytes(eager))
    assert not as_bytes(eager)[1].cpu().equal(as_bytes(given)[1]) and eager["k_cache"]._version


def test_a_compiled_step_does_not_copy_the_cache(gpu):
    step, given = fp8_step()
    given = copied(given, gpu)
    given |= {name: given[name].new_zeros(2**15, 8, 2, D) for name in ("k_cache", "v_cache")}
    step = compiled(step, gpu)
    step(**given)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(**given)
    assert torch.cuda.max_memory_allocated() - before < given["k_cache"].nbytes / 2


def test_the_other_kind_of_fp8_is_refused():
    step, given = fp8_step()
    with pytest.raises(InputError, match=r"k_cache has dtype .*float8_e4m3fnuz"):
        step(**given | {"k_cache": given["k_cache"].view(torch.float8_e4m3fnuz)})


def test_a_gradient_is_refused():
    step, given = fp8_step()
    with pytest.raises(InputError, match="q requires a gradient, which kv_append in place does not give"):
        step(**given | {"q": given["q"].requires_grad_()})
