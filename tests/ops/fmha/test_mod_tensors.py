"""A `mask_mod` or a `score_mod` that reads tensors."""

import ml_dtypes
import numpy as np
import pytest
import torch

from dispatcher import FmhaBackwardConfig, FmhaKernelConfig, InputError, fn, setup_dispatcher, validate
from dispatcher.ops.fmha.op import FmhaOp
from dispatcher.ops.fmha_bwd.op import FmhaBackwardOp
from dispatcher.plugin import Kernel
from dispatcher.torch import Operator
from tests.ops.fmha.inputs import on_cpu, sample
from tests.support import on_target, to_host

SIZES = {"batch": 2, "nhead_q": 4, "nhead_k": 2, "seqlen_q": 150, "seqlen_k": 150}
B, H, I, J = np.ogrid[:2, :4, :150, :150]  # noqa: E741
RNG = np.random.default_rng(0)
DOC = np.sort(RNG.integers(0, 4, (2, 150))).astype(np.int32)
TABLE = RNG.standard_normal((150, 4)).astype(np.float32).T


def same_document(b, h, i, j, doc):
    return doc[b, i] == doc[b][j]


def relative(score, b, h, i, j, table):
    """Its index is negative for the keys that a causal mask hides."""
    return score + table[h, i - j]


def chosen(b, h, i, j, blocks, order, prefix):
    return blocks[order[i // 32], j // 32] | (j < prefix)


def gated(score, b, h, i, j, doc, gain):
    return score * gain[doc[b, j]]


BLOCKS, ORDER = RNG.integers(0, 2, (5, 5)).astype(bool), np.array([3, 0, 4, 1, 2], np.int64)
GAIN = np.array([0.5, 1.5, -1, 1], ml_dtypes.bfloat16)
# The config's fields, the tensors, and the same as factors and terms for the scores.
CASES = {
    "documents and a table": (
        {"mask": "causal", "mask_mod": same_document, "score_mod": relative},
        {"doc": DOC, "table": TABLE},
        (1, np.where((DOC[B, I] == DOC[B, J]) & (J <= I), TABLE[H, I - J], -np.inf)),
    ),
    "blocks and a prefix": (
        {"mask_mod": chosen},
        {"blocks": BLOCKS, "order": ORDER, "prefix": np.array(7, np.uint8)},
        (1, np.where(BLOCKS[ORDER[I // 32], J // 32] | (J < 7), 0, -np.inf)),
    ),
    "one tensor in both": (
        {"mask_mod": same_document, "score_mod": gated},
        {"doc": DOC.astype(np.int64), "gain": GAIN},
        (GAIN.astype(float)[DOC[B, J]], np.where(DOC[B, I] == DOC[B, J], 0, -np.inf)),
    ),
}
FIELDS, TENSORS, _ = CASES["documents and a table"]


def textbook(q, k, v, factor, term):
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    factor, term = (torch.as_tensor(each, device=q.device) for each in (factor, term))
    return (q @ k.mT / 8 * factor + term).softmax(-1) @ v


def qkv():
    rng = np.random.default_rng(1)
    return {n: rng.standard_normal((2, 2 + 2 * (n == "q"), 150, 64)).astype(np.float16) for n in "qkv"}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(3)
def test_forward(engine, case):
    fields, tensors, plain = CASES[case]
    out, _ = engine.run(engine.setup(**fields), qkv() | tensors)
    expected = textbook(*(torch.tensor(each).double() for each in qkv().values()), *plain)
    np.testing.assert_allclose(out, expected, atol=4e-3)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "sizes", [{"packed": True}, {"page_size": 16, "seqlen_q": 2, "seqlen_k": 700}, {"bias": "bool"}]
)
def test_sample_inputs_in_every_layout(engine, sizes):
    fmha = engine.setup(mask_mod=chosen, score_mod=gated)
    engine.run(fmha, sample(fmha.config, **sizes))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(6)
def test_gradients(target, case, backend):
    fields, tensors, plain = CASES[case]
    device = "cpu" if target.startswith("emu") else "cuda"
    operator = Operator(FmhaKernelConfig(hdim_q=64, **fields), target)
    call = torch.compile(operator.__call__, backend=backend, fullgraph=True) if backend else operator
    tensors = {
        n: torch.tensor(x.astype(np.float32) if x is GAIN else x, device=device) for n, x in tensors.items()
    }
    leaves = [torch.tensor(each, device=device, requires_grad=True) for each in qkv().values()]
    seed = torch.randn(leaves[0].shape, generator=torch.Generator().manual_seed(0)).to(leaves[0])
    got = torch.autograd.grad(call(*leaves, **tensors), leaves, seed)
    expected = torch.autograd.grad(textbook(*(each.double() for each in leaves), *plain), leaves, seed)
    torch.testing.assert_close(got, expected, atol=2e-2, rtol=1e-2)


def test_a_table_that_requires_a_gradient_is_refused():
    arguments = {name: torch.tensor(x) for name, x in (qkv() | TENSORS).items()}
    arguments["table"].requires_grad_()
    with pytest.raises(InputError, match="table requires a gradient"):
        Operator(FmhaKernelConfig(hdim_q=64, **FIELDS), "emu")(**arguments)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "place", ["emu:sm_90", "emu:gfx1100", "isa:gfx942", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_both_passes_validate(place):
    fields = {"hdim_q": 64, "mask_mod": same_document, "score_mod": gated}
    cases = [{"config": kind(**fields), "sizes": SIZES} for kind in (FmhaKernelConfig, FmhaBackwardConfig)]
    cases.append({"config": FmhaKernelConfig(hdim_q=64, **FIELDS), "inputs": qkv() | TENSORS})
    report = validate(cases, [place])
    assert report.passed, report


def test_new_values_and_lengths_compile_nothing(monkeypatch):
    fmha = on_cpu(hdim_q=64, **FIELDS)
    others = {"doc": np.zeros((3, 999), np.int32)[:, ::2], "table": np.ones((4, 200), np.float32)}
    fmha(**qkv(), **TENSORS)
    monkeypatch.setattr(Kernel, "source", None)
    assert fmha.verify(fmha(**qkv(), **others), **qkv(), **others).passed


def test_the_check_reads_the_tensors(target):
    """On a GPU, only the screen can lead a sample to the few rows that differ."""
    fmha, inputs = setup_dispatcher(FmhaKernelConfig(hdim_q=64, **FIELDS), target), qkv() | TENSORS
    out, doc = fmha.reference(**inputs).astype(np.float16), DOC.copy()
    doc[1, 77] = 9
    mode = "full" if target.startswith("emu") else "sample"
    assert fmha.verify(out, **inputs, check=mode).passed
    assert not fmha.verify(out, **inputs | {"doc": doc}, check=mode).passed


@pytest.mark.parametrize(
    ("fields", "shape", "words"),
    [
        ({"mask_mod": lambda b, h, i, j, t: t[b, j] > 0}, (2, 149), "t at index 149 of axis 1, for b = 0"),
        ({"mask_mod": lambda b, h, i, j, t: t[b, j] > 0}, (1, 150), "index 1 of axis 0, for b = 1"),
        ({"score_mod": lambda s, b, h, i, j, t: s + t[h, i - j]}, (4, 150), "index -1 of axis 1"),
        ({"score_mod": lambda s, b, h, i, j, t: s + t[t[j] * 2**40]}, (150,), "index 1099511627776"),
        ({"mask_mod": lambda b, h, i, j, t: (j <= i + 1) & (t[i - j] > 0)}, (150,), "i = 0, j = 1"),
        ({"mask_mod": lambda b, h, i, j, t: (t[j] > 0) | (t[i] > 0)}, (149,), "i = 149, j = 149"),
        ({"score_mod": lambda s, b, h, i, j, t: fn.where(s > 1e9, t[i - j], s)}, (150,), "index -1"),
        ({"mask_mod": lambda b, h, i, j, t: (j <= i) & (t[i - j] > 0)}, (150,), None),
        ({"mask_mod": lambda b, h, i, j, t: (t[i - j] > 0) | (j > i)}, (150,), None),
        ({"score_mod": lambda s, b, h, i, j, t: s + fn.where(j < 9, t[j], 0)}, (9,), None),
        ({"score_mod": lambda s, b, h, i, j, t: s + t[j], "mask_mod": lambda b, h, i, j: j < 9}, (9,), None),
    ],
)
def test_an_index_outside_is_refused_where_it_counts(fields, shape, words):
    reference, inputs = on_cpu(hdim_q=64, **fields).reference, qkv() | {"t": np.ones(shape, np.int32)}
    if words is None:
        assert np.isfinite(reference(**inputs)).all()
    else:
        with pytest.raises(InputError, match=words):
            reference(**inputs)


@pytest.mark.parametrize("short", ["doc", "table"])
@pytest.mark.one_in(2)
def test_the_hot_path_gives_nan_in_just_those_rows(engine, short, monkeypatch):
    """The emulator's tensors are on the host, where the hot path would look first."""
    fmha, inputs = engine.setup(**FIELDS), qkv() | TENSORS | {"doc": np.zeros_like(DOC)}
    sound, _ = engine.run(fmha, inputs)
    for op in (FmhaOp, FmhaBackwardOp):
        monkeypatch.setattr(op, "check_values", lambda *_: None)
    bad = inputs | {short: inputs[short][:, :100].copy()}
    out, _ = to_host(engine.setup(**FIELDS)(**engine.place(bad)))
    assert np.isnan(out[:, :, 100:]).all()
    np.testing.assert_allclose(out[:, :, :100], sound[:, :, :100], atol=2e-3)

    backward = setup_dispatcher(FmhaBackwardConfig(hdim_q=64, **FIELDS), engine.target)
    given = bad | {"dout": sound, "o": sound, "lse": np.ones((2, 4, 150), np.float32)}
    dq, _, _ = to_host(backward(**{name: on_target(x, engine.target) for name, x in given.items()}))
    assert np.isnan(dq[:, :, 100:]).all() and np.isfinite(dq[:, :, :100]).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"doc": None}, "doc is missing"),
        ({"doc": 3}, "doc is int 3; expected a tensor"),
        ({"doc": DOC[0]}, "expected 2 axes"),
        ({"doc": DOC[:, :0]}, "none empty"),
        ({"doc": DOC.astype(np.float64)}, "doc has dtype float64"),
        (
            {"doc": DOC.astype(np.float32)},
            "with doc of float32, gain of bfloat16, score_mod: .* takes an integer",
        ),
        ({"docs": DOC}, "no argument 'docs'"),
    ],
)
def test_wrong_tensors(change, words):
    fields, tensors, _ = CASES["one tensor in both"]
    with pytest.raises(InputError, match=words):
        on_cpu(hdim_q=64, **fields)(**qkv() | tensors | change)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mask_mod": lambda b, h, i, j, bias: bias[j]}, "parameter 'bias'"),
        ({"mask_mod": lambda b, h, i, j, t: j <= i}, "reads t nowhere"),
        ({"mask_mod": lambda b, h, i, j, t: t[i] == t[b, j]}, "with 1 and with 2 indices"),
        ({"mask_mod": lambda b, h, i, j, t: t[-1] == j}, "counts from 0"),
        ({"mask_mod": lambda b, h, i, j, t: t[:3] == j}, "slice"),
        ({"mask_mod": same_document, "score_mod": lambda s, b, h, i, j, doc: s + doc[j]}, "doc 1 indices"),
        ({"score_mod": lambda s, b, h, i, j, t: t[fn.where(s > 0, 1, 0)]}, "depends on the score"),
    ],
)
def test_wrong_functions(fields, words):
    with pytest.raises(ValueError, match=words):
        FmhaKernelConfig(**fields)


def test_no_operand_can_be_a_tensors_name():
    for op, config in ((FmhaOp(), FmhaKernelConfig()), (FmhaBackwardOp(), FmhaBackwardConfig())):
        for name in sum(op.parameters(config), ()):
            with pytest.raises(ValueError, match=f"parameter '{name}'"):
                FmhaKernelConfig(mask_mod=eval(f"lambda _b, _h, _i, _j, {name}: {name}[_j]"))


def test_a_config_keeps_what_its_function_captured_for_every_dtype():
    limit = 5
    fmha = on_cpu(hdim_q=64, mask_mod=lambda b, h, i, j, t, step=1: t[j] < limit * step)
    limit = 0
    for dtype in (np.int16, np.float16):
        inputs = qkv() | {"t": np.arange(150, dtype=dtype)}
        expected = on_cpu(hdim_q=64).reference(inputs["q"], inputs["k"][:, :, :5], inputs["v"][:, :, :5])
        np.testing.assert_allclose(fmha.reference(**inputs), expected)
