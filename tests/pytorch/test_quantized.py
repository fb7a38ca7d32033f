"""`QuantizedLinear` and `QuantizedEmbedding`."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from dispatcher.ops.common.quantized.formats import GGUF_FORMATS
from dispatcher.torch import QuantizedEmbedding, QuantizedLinear, quantized_ops
from tests.pytorch.gguf_files import random_weight
from tests.pytorch.tiny_models import error_of

STORED = Path(__file__).parents[1] / "data" / "stored"
N, K = 37, 256
ROUNDING = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 2e-6}
BF16 = ROUNDING[torch.bfloat16]


def layer(device, weight_format="q4_0", dtype=torch.bfloat16, seed=0):
    """With the float32 weight and bias that it stands for."""
    data, weight = random_weight(weight_format, N, K, seed)
    bias = torch.randn(N).to(dtype).float()
    return QuantizedLinear(data, weight_format, bias, dtype, device), weight.to(device), bias.to(device)


def vectors(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, K).to(device, dtype).requires_grad_()


def assert_is_the_layer(call, x, weight, bias, limit=BF16):
    y = call(x)
    assert y.shape == (*x.shape[:-1], N)
    assert error_of(y, linear(x.float(), weight, bias)) < limit
    incoming = torch.randn_like(y)
    assert error_of(torch.autograd.grad(y, x, incoming)[0], incoming.float() @ weight) < limit
    return y


@pytest.mark.one_in(len(GGUF_FORMATS))
@pytest.mark.parametrize("weight_format", GGUF_FORMATS)
def test_each_format_gives_the_values_of_gguf(weight_format, one_device):
    module, weight, bias = layer(one_device, weight_format)
    assert_is_the_layer(module, vectors(one_device, 2, 3), weight, bias)
    table = QuantizedEmbedding(random_weight(weight_format, N, K)[0], weight_format, device=one_device)
    indices = torch.tensor([[N - 1, 0, 5], [5, 16, 1]], device=one_device)
    torch.testing.assert_close(table(indices), weight[indices].bfloat16())
    torch.testing.assert_close(module.dequantize(), weight.bfloat16())


def test_any_leading_axes(one_device):
    module, weight, bias = layer(one_device)
    for x in (vectors(one_device), vectors(one_device, 3, 1, 2).transpose(0, 2)):
        assert_is_the_layer(module, x, weight, bias)
    empty = vectors(one_device, 2, 0)
    module(empty).sum().backward()
    assert empty.grad.shape == empty.shape


def test_gradients_by_slabs_of_a_bias_and_of_second_order(one_device, monkeypatch):
    monkeypatch.setattr(quantized_ops, "SLAB_WEIGHTS", 16 * K)
    module, weight, bias = layer(one_device)
    x, saved = vectors(one_device, 3), []
    assert_is_the_layer(lambda x: checkpoint(module, x, use_reentrant=False), x, weight, bias)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = module(x)
    assert [each.dtype for each in saved] == [torch.uint8]
    first, of_bias = torch.autograd.grad(y.square().sum() / 2, (x, module.bias), create_graph=True)
    assert error_of(of_bias, y.sum(0)) < BF16
    assert error_of(torch.autograd.grad(first.sum(), x)[0], (weight.sum(1) @ weight).expand(3, K)) < 2 * BF16


def test_an_output_may_be_changed_in_place(one_device):
    data, weight = random_weight("q4_0", N, K)
    module = QuantizedLinear(data, "q4_0", device=one_device)
    assert_is_the_layer(
        lambda x: module(x).add_(1),
        vectors(one_device, 2, 3),
        weight.to(one_device),
        torch.ones(N, device=one_device),
    )


def test_autocast(one_device):
    module, weight, bias = layer(one_device, dtype=torch.float32)
    x = vectors(one_device, 3, dtype=torch.float32)
    call = torch.autocast(one_device, torch.bfloat16)(module)
    assert assert_is_the_layer(call, x, weight, bias).dtype == torch.bfloat16


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_dtype_follows_to(dtype, one_device):
    module, weight, bias = layer(one_device)
    y = assert_is_the_layer(
        module.to(dtype), vectors(one_device, 3, dtype=dtype), weight, bias, ROUNDING[dtype]
    )
    table = QuantizedEmbedding(random_weight("q4_0", N, K)[0], "q4_0").to(one_device, dtype)
    assert y.dtype == table(torch.tensor(3, device=one_device)).dtype == dtype


class Tied(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.output, self.values, self.shift = layer(device)
        self.table = QuantizedEmbedding(random_weight("q4_0", N, K)[0], "q4_0", device=device)
        self.table.weight = self.output.weight

    def forward(self, x, indices):
        return self.output(x + self.table(indices))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_compiles_whole_and_once(backend, one_device):
    model = Tied(one_device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for count, stance in ((3, "default"), (5, "fail_on_recompile")):
        x, indices = vectors(one_device, 2, count), torch.arange(count, device=one_device)
        with torch.compiler.set_stance(stance):
            got, expected = compiled(x, indices), model(x, indices)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))


@pytest.mark.sweep
def test_exports(one_device):
    model, file = Tied(one_device), io.BytesIO()
    arguments = vectors(one_device, 3).detach(), torch.arange(3, device=one_device)
    torch.export.save(torch.export.export(model, arguments), file)
    assert torch.equal(torch.export.load(file).module()(*arguments), model(*arguments))


@pytest.mark.parametrize("count", [2, 70])
def test_both_passes_replay_in_a_graph(count, gpu):
    model, x, indices = Tied(gpu), vectors(gpu, count), torch.zeros(count, dtype=torch.int64, device=gpu)

    def step():
        y = model(x, indices)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    x.detach().normal_()
    indices.random_(N)
    graph.replay()
    torch.testing.assert_close(replayed, step())


def test_moves_between_devices_and_stays_tied(gpu):
    model = Tied("cpu")
    for device in (gpu, "cpu"):
        model.to(device)
        assert model.table.weight is model.output.weight
        assert {each.device.type for each in model.state_dict().values()} == {device}
        assert_is_the_layer(model.output, vectors(device, 3), model.values.to(device), model.shift.to(device))
    assert torch.equal(model.output.weight, layer(gpu)[0].weight.cpu())


def test_saves_loads_and_copies(one_device, tmp_path):
    module, x = layer(one_device)[0], vectors(one_device, 3)
    save_file(module.state_dict(), tmp_path / "state")
    torch.save(module, tmp_path / "module")
    other = layer(one_device, seed=1)[0]
    assert not torch.equal(other(x), module(x))
    other.load_state_dict(load_file(tmp_path / "state"))
    for each in (other, torch.load(tmp_path / "module", weights_only=False), copy.deepcopy(module)):
        assert torch.equal(each(x), module(x))


def test_a_stored_state_opens(one_device):
    """The file is never rewritten. It holds a layer's state, and the values that `gguf` gives its weight."""
    state = load_file(STORED / "quantized-linear-v2.safetensors")
    weight = state.pop("values").to(one_device)
    module = QuantizedLinear(np.zeros((5, 36), np.uint8), "q4_0", np.zeros(5, bfloat16), device=one_device)
    module.load_state_dict(state)
    x = torch.randn(3, 64).to(one_device, torch.bfloat16)
    assert error_of(module(x), linear(x.float(), weight, state["bias"].to(weight))) < BF16


def test_a_state_of_another_format_or_version_is_refused():
    module, other = layer("cpu")[0], layer("cpu", "q4_k")[0].state_dict()
    before = module.weight.clone()
    assert other["weight"].shape == before.shape
    newer = torch.tensor(list(module.tag.replace("/v", "/v9").encode()), dtype=torch.uint8)
    for state, message in (
        (other, "was packed as .*q4_k"),
        ({"weight": other["weight"]}, "has no packing"),
        (other | {"packing": newer}, "was packed as .*v9"),
    ):
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state, strict=False)
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize(
    "use", ["by hand", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("dora", "merge"))]
)
def test_the_weight_never_passes_for_floats(use):
    """Here the packed bytes of a row are as many as its weights."""
    module = QuantizedLinear(random_weight("q5_1", 16, 576)[0], "q5_1")
    assert module.packed().data.shape == (16, 576)
    with pytest.raises(RuntimeError, match="size of tensor"):
        if use == "by hand":
            module.weight + torch.zeros(16, 576)
        else:
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(target_modules=["0"], use_dora=use == "dora")
            peft.get_peft_model(torch.nn.Sequential(module), config).merge_and_unload(safe_merge=True)


DATA = np.zeros((N, 144), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QuantizedLinear(DATA, "iq2_xs"), "iq2_xs"),
        (lambda: QuantizedLinear(DATA, "int8"), "int8"),
        (lambda: QuantizedLinear(DATA, "q8_0"), "144 bytes in a row"),
        (lambda: QuantizedLinear(DATA.astype(np.float32), "q4_0"), "weight has dtype float32"),
        (lambda: QuantizedLinear(DATA.tolist(), "q4_0"), "weight is .*expected a tensor"),
        (lambda: QuantizedLinear(DATA, "q4_0", torch.zeros(1)), "expected 37 floats"),
        (lambda: QuantizedLinear(DATA, "q4_0", dtype=torch.float64), "dtype is torch.float64"),
        (lambda: QuantizedLinear(DATA, "q4_0").double(), "dtype is torch.float64"),
        (lambda: QuantizedLinear(DATA, "q4_0")(torch.zeros(K)), "x has dtype torch.float32"),
        (lambda: QuantizedLinear(DATA, "q4_0")(torch.zeros(2, 32).bfloat16()), "x has length 32"),
        (lambda: QuantizedEmbedding(DATA, "q4_0")(torch.zeros(2)), "indices has dtype float32"),
        (lambda: QuantizedEmbedding(DATA, "q4_0")(torch.tensor([N])), "indices"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
