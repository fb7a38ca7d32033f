"""Every op inside `torch.compile`, `torch.export` and CUDA graphs gives the bits that it gives eagerly."""

import copy

import numpy as np
import pytest
import torch
from pydantic import Field

from dispatcher import (
    FmhaKernelConfig,
    GemvConfig,
    InputError,
    Packed,
    ReduceConfig,
    RopeConfig,
    UnsupportedError,
    fn,
)
from dispatcher.plugin import Op
from dispatcher.torch import Operator, scaled_dot_product_attention
from dispatcher.torch.graph_ops import custom_ops
from tests.core.lab import Axpy, AxpyConfig
from tests.plugins import install, python

ROPE = RopeConfig(data_type="bf16", hdim=64, style="half")


def normal(*shape, device="cpu"):
    return torch.randn(shape).to(device, torch.bfloat16)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def compiled(function, device="cpu", **options):
    """On the CPU, Inductor would spend half a minute in the C++ compiler."""
    return torch.compile(
        function, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor", **options
    )


class Block(torch.nn.Module):
    """All the ops in a row."""

    def __init__(self, device):
        super().__init__()
        self.norm = Operator(ReduceConfig(data_type="bf16", function="rmsnorm"))
        self.rope = Operator(ROPE)
        self.fmha = Operator(
            FmhaKernelConfig(data_type="bf16", hdim_q=64, layout="bshd", mask="causal", lse=True)
        )
        self.gemv = Operator(GemvConfig(data_type="bf16", weight_format="int8"))
        self.register_buffer("gain", normal(128, device=device))
        self.register_buffer("weight", torch.randint(-99, 99, (24, 128), dtype=torch.int8, device=device))

    def forward(self, x):
        h = self.norm(x, self.gain, eps=1e-5).unflatten(-1, (2, 64))
        q, k = self.rope(h, h[:, :, :1], positions=torch.arange(x.shape[1], device=x.device) + 7)
        h, lse = self.fmha(q, k, h[:, :, 1:], scale=0.1)
        h = h.transpose(1, 2)
        h = scaled_dot_product_attention(h, h, h, is_causal=True).transpose(1, 2)
        return self.gemv(self.weight, h[:, -1].flatten(1), weight_scale=0.01), h, lse


def test_compile(one_device):
    block, x = Block(one_device), normal(2, 19, 128, device=one_device)
    assert_same(compiled(block, one_device)(x), block(x))


def test_one_graph_serves_all_sizes():
    block = Block("cpu")
    dynamic = compiled(block, dynamic=True)
    dynamic(normal(3, 19, 128))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, length in [(5, 7), (4, 40)]:
            x = normal(batch, length, 128)
            assert_same(dynamic(x), block(x))


@pytest.mark.sweep
def test_exported_program_runs_in_another_process(tmp_path):
    block, x = Block("cpu"), normal(2, 19, 128)
    program = torch.export.export(block, (x,))
    called = {str(node.target) for node in program.graph.nodes}
    names = ("fmha", "rope", "gemv", "reduce", "scaled_dot_product_attention")
    assert called >= {f"dispatcher.{name}.default" for name in names}
    torch.export.save(program, tmp_path / "block.pt2")
    torch.save((x, block(x)), tmp_path / "case.pt")
    code = (
        "import torch, dispatcher.torch; torch.ops.dispatcher.axpy, torch.ops.dispatcher.axpy_;"
        "x, y = torch.load('case.pt');"
        "torch.testing.assert_close(torch.export.load('block.pt2').module()(x), y, rtol=0, atol=0)"
    )
    done = python(install(tmp_path, "axpy", "from tests.core.lab import *"), "-c", code)
    assert done.returncode == 0, done.stderr


def test_modules_with_operators_can_be_copied():
    block, x = Block("cpu"), normal(2, 19, 128)
    assert_same(copy.deepcopy(block)(x), block(x))


def test_functions_that_differ_in_a_captured_number():
    def apply(operator, x):
        return operator(x)

    def scaled_sum(factor):
        return Operator(ReduceConfig(data_type="fp32", function=lambda x: fn.sum(x) * factor))

    traced, x = compiled(apply), torch.ones(3, 50)
    assert [traced(scaled_sum(factor), x).tolist() for factor in (2, 3)] == [[100] * 3, [150] * 3]


def test_operators_that_differ_only_in_what_json_leaves_out(axpy, monkeypatch):
    class Private(AxpyConfig):
        factor: float = Field(1.0, exclude=True)

    monkeypatch.setattr(Axpy, "config_type", Private)
    monkeypatch.setattr(Axpy, "problem", lambda op, config, given: (given["x"], config.factor, None))
    operators, x = [Operator(Private(factor=factor), "emu:sm_80") for factor in (2, 3)], torch.ones(3, 5)
    assert [compiled(add)(x)[0, 0].item() for add in operators] == [2, 3]
    first = Operator(ROPE)
    monkeypatch.setenv("DISPATCHER_TARGET", "emu:sm_80")
    assert Operator(ROPE)._key != first._key


def test_numbers_that_change_between_calls(one_device):
    norm = Operator(ReduceConfig(data_type="bf16", function="rmsnorm"))
    x, gain = normal(3, 128, device=one_device), normal(128, device=one_device)
    traced = compiled(lambda x, eps: norm(x, gain, eps), one_device)
    for eps in (0.5, 2.0, 7.0, 1, 3, 9):
        assert_same(traced(x, eps), norm(x, gain, eps))


def test_packed_sequences_with_lse():
    fmha = Operator(FmhaKernelConfig(data_type="bf16", hdim_q=64, mask="causal", lse=True))
    x, starts = normal(30, 2, 64), torch.tensor([0, 12, 30], dtype=torch.int32)

    def attend(x):
        out, lse = fmha(x, x, x, cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=18)
        return out, lse, lse.shape

    assert_same(compiled(attend)(x), attend(x))


def test_one_graph_serves_all_values_of_an_integer(one_device):
    fmha = Operator(FmhaKernelConfig(data_type="bf16", hdim_q=64))
    x = normal(30, 2, 64, device=one_device)
    starts = torch.tensor([0, 12, 30], dtype=torch.int32, device=one_device)

    def attend(x, longest):
        return fmha(x, x, x, cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=longest)

    traced = compiled(attend, dynamic=True)
    traced(x, 18)
    with torch.compiler.set_stance("fail_on_recompile"):
        for longest in (19, 25):
            assert_same(traced(x, longest), attend(x, longest))
        with pytest.raises(InputError, match="max_seqlen_q"):
            traced(x, 2**40)


@pytest.mark.parametrize("values", [(7, 9, 11), (0.3, 0.7, -1e30)])
@pytest.mark.parametrize("inplace", [False, True])
def test_one_graph_serves_all_values_of_a_plugins_number(axpy, values, inplace):
    add = Operator(axpy(scaled=True).config, "emu:sm_80")
    traced = compiled(lambda x, scale: add(x, scale=scale, inplace=inplace), dynamic=True)
    for scale in values:
        with torch.compiler.set_stance("default" if scale == values[0] else "fail_on_recompile"):
            assert_same(traced(x := torch.ones(3, 5), scale), (torch.full((3, 5), float(scale)),) * 2)
        assert x[0, 0] == (scale if inplace else 1)


def test_one_graph_serves_all_values_of_eps():
    norm, x, gain = Operator(ReduceConfig(data_type="bf16", function="rmsnorm")), normal(3, 128), normal(128)
    traced = compiled(lambda x, eps: norm(x, gain, eps), dynamic=True)
    traced(x, 0.25)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(traced(x, 7.0), norm(x, gain, 7.0))


def test_an_op_that_reads_a_number_gets_the_real_one(axpy, monkeypatch):
    add, x = Operator(axpy().config, "emu:sm_80"), torch.ones(3, 5)
    monkeypatch.setattr(Axpy, "problem", lambda op, config, given: (given["x"], abs(given["scale"]), None))
    traced = compiled(lambda x, scale: add(x, x, scale), dynamic=True)
    assert [traced(x, scale)[0, 0].item() for scale in (-7, -0.5, -1.5)] == [8, 1.5, 2.5]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_changing_scale_under_inductor(gpu, mode):
    fmha, q = Operator(FmhaKernelConfig(data_type="bf16", hdim_q=64)), normal(1, 2, 19, 64, device=gpu)
    traced = torch.compile(
        lambda q, scale: fmha(q, q, q, scale=scale), fullgraph=True, dynamic=True, mode=mode
    )
    for scale in (0.01, 0.01, 0.01, 0.03, 0.03, 0.03, 0.01):
        with torch.compiler.set_stance(
            "fail_on_recompile" if (mode, scale) == ("default", 0.03) else "default"
        ):
            assert_same(traced(q, scale), fmha(q, q, q, scale=scale))


def test_packed_weights(one_device):
    gemv = Operator(GemvConfig(data_type="bf16", weight_format="int8"))
    traced, x = compiled(lambda w, x: gemv(w, x) * 2, one_device), normal(3, 128, device=one_device)
    for index, kind in enumerate((lambda w: w.to(one_device), lambda w: w.numpy())):
        weight = torch.randint(-99, 99, (24, 128), dtype=torch.int8)
        packed = gemv.pack(kind(weight))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same(traced(packed, x), gemv(weight.to(one_device), x) * 2)


class Linear(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.gemv = Operator(GemvConfig(data_type="bf16", weight_format="int8"))
        self.own = self.gemv.pack(weight)
        self.register_buffer("data", self.own.data.clone())

    def forward(self, given, x):
        return [self.gemv(weight, x) for weight in (given, self.own, Packed(self.data, self.own.tag))]


def test_packed_weights_are_saved_and_exported(tmp_path):
    linear, x = Linear(torch.randint(-99, 99, (24, 120), dtype=torch.int8)), normal(3, 120)
    torch.save(linear.own, tmp_path / "weight.pt")
    loaded = torch.load(tmp_path / "weight.pt")
    torch.export.save(torch.export.export(linear, (loaded, x)), tmp_path / "linear.pt2")
    for twin in (torch.export.load(tmp_path / "linear.pt2").module(), compiled(linear)):
        assert_same(twin(loaded, x), [linear.gemv(linear.own, x)] * 3)


@pytest.mark.parametrize("where", ["cpu", "device"])
def test_one_graph_serves_all_values_of_a_scalar_in_a_tensor(one_device, where):
    norm = Operator(ReduceConfig(data_type="bf16", function="rmsnorm"))
    x, gain = normal(3, 128, device=one_device), normal(128, device=one_device)
    options = {} if one_device == "cpu" else {"mode": "reduce-overhead"}
    traced = compiled(lambda x, eps: norm(x * 2, gain, eps) * 2, one_device, **options)
    for index, eps in enumerate((0.5, 2.0, 7.0, 1.0, 3.0)):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = traced(x, torch.tensor(eps, device="cpu" if where == "cpu" else one_device))
        assert_same(got, norm(x * 2, gain, eps) * 2)


def test_rope_in_place_in_a_fused_tensor(one_device):
    rope, qkv = Operator(ROPE), normal(2, 9, 8, 64, device=one_device)

    def turn(qkv):
        q, _ = rope(qkv[:, :, :4], qkv[:, :, 4:6], inplace=True)
        return q * 2

    expected = torch.cat([*rope(qkv[:, :, :4], qkv[:, :, 4:6]), qkv[:, :, 6:]], 2)
    doubled = compiled(turn, one_device)(qkv)
    assert_same((qkv, doubled), (expected, expected[:, :, :4] * 2))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_plugins_op_writes_in_place(axpy, inplace, scaled):
    operator = Operator(axpy(scaled=scaled).config, "emu:gfx942")
    traced = compiled(lambda x, y: operator(x[:, :5], y, scale=2.0, inplace=inplace), dynamic=True)
    for rows in (3, 4):
        x, y = torch.ones(rows, 8), torch.ones(rows, 5)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            assert_same(traced(x, y), (3 * y, 2 * y) if scaled else 3 * y)
        assert x.tolist() == [[3 if inplace else 1] * 5 + [1] * 3] * rows


def test_a_write_in_place_must_be_declared(axpy, monkeypatch):
    monkeypatch.setattr(Axpy, "overwrites", Op.overwrites)
    with pytest.raises(UnsupportedError, match=r"overwrite \['x'\]; a graph needs its Op.overwrites"):
        Operator(axpy().config)(torch.ones(3, 5, device="meta"), inplace=True)


def test_any_name_of_an_op_serves():
    assert [str(each.op) for each in custom_ops("2d-pool_")] == [
        f"dispatcher.op2d_pool{end}.default" for end in ("", "_")
    ]


def test_out():
    rope, q = Operator(ROPE), normal(2, 9, 4, 64)
    out = torch.empty_like(q)
    compiled(lambda: rope(q, out=out))()
    assert_same(out, rope(q))


def test_no_gradient_goes_missing_in_place():
    rope, q = Operator(ROPE), normal(2, 9, 4, 64).requires_grad_()

    def turn(q):
        return rope(q * 1, inplace=True)

    with pytest.raises(InputError, match="requires a gradient"):
        turn(q)
    with pytest.raises(Exception, match="requires a gradient"):
        compiled(turn)(q)
    with torch.no_grad():
        assert_same(compiled(turn)(q), turn(q))


def test_refusals():
    rope, q = Operator(ROPE), normal(2, 9, 4, 64)
    with pytest.raises(InputError, match="no argument is a PyTorch tensor"):
        rope(np.ones((2, 9, 4, 64)))
    for arguments, message in [
        ({"position": torch.arange(9)}, "no argument 'position'"),
        ({"positions": "all"}, "positions cannot be part of a PyTorch graph"),
        ({"k": q.float()}, "k has dtype float32"),
        ({"q": q}, "q twice"),
        ({"k": q.float(), "inplace": True}, "k has dtype float32"),
        ({"k": 3, "inplace": True}, "k is written in place; expected a PyTorch tensor"),
        ({"out": q, "inplace": True}, "expected no out"),
        ({"out": "here"}, "out does not have"),
    ]:
        with pytest.raises(InputError, match=message):
            rope(q.to("meta"), **arguments)
    with pytest.raises(InputError, match="q is missing"):
        rope(k=q.to("meta"))


def test_schemas_and_fakes_agree_with_the_kernels():
    q, key = normal(2, 9, 4, 64), Operator(ROPE)._key
    ops, heads_first = torch.ops.dispatcher, q.transpose(1, 2)
    for op, arguments in [
        (ops.rope, (key, "q k", [q, q], [], [])),
        (ops.rope_, ([q.clone()], "q", key, "inplace=True", [], [], [])),
        (ops.scaled_dot_product_attention, (heads_first, heads_first, heads_first, None, "no", None, False)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_cuda_graph_follows_its_input(gpu):
    block, x = Block(gpu), normal(2, 19, 128, device=gpu)
    block(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = block(x)
    for _ in range(2):
        x.copy_(normal(*x.shape))
        graph.replay()
        assert_same(captured, block(x))


def test_compile_with_cuda_graphs(gpu):
    block = Block(gpu)
    replayed = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        x = normal(2, 19, 128, device=gpu)
        assert_same(replayed(x), block(x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
