"""A patched model does what the unpatched one does, whatever was done to it before or after."""

import copy
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

from dispatcher.torch import Operator  # noqa: E402
from dispatcher.transformers import patch_model  # noqa: E402
from tests.pytorch.tiny_models import error_of, on_our_kernels, random_model  # noqa: E402

pytestmark = pytest.mark.usefixtures("registered")

TOKENS = torch.arange(2, 22)[None]
CLOSE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}


@pytest.fixture
def ops(monkeypatch):
    """The op of each call of our kernels."""
    seen, call = [], Operator.__call__
    monkeypatch.setattr(Operator, "__call__", lambda *a: seen.append(a[0].dispatcher.config.op) or call(*a))
    return seen


def assert_alike(patched, model, tokens=TOKENS):
    got, expected = patched(tokens).logits, model(tokens).logits
    assert got.dtype == expected.dtype
    assert error_of(got, expected) < CLOSE[got.dtype]


class RMSNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.variance_epsilon = torch.nn.Parameter(torch.zeros(128)), 1e-6

    def forward(self, x):
        return torch.nn.functional.rms_norm(x, (128,), 1 + self.weight, self.variance_epsilon)


def scale_second_half_of_sines(_module, _inputs, output):
    output[1][..., 32:] *= 0.5


def own_attention_reads_the_cosines(model):
    model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, a, options: (a, options | {"position_embeddings": options["position_embeddings"][::-1]}),
        with_kwargs=True,
    )


CHANGES = {
    "norm hook": lambda m: m.norm.register_forward_hook(lambda _, __, output: output.flip(-1)),
    "norm pre-hook": lambda m: m.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    "rotary hook": lambda m: m.rotary_emb.register_forward_hook(scale_second_half_of_sines),
    "attention hook": own_attention_reads_the_cosines,
    "own class": lambda m: setattr(m, "norm", RMSNorm()),
    "own class by Llama's name": lambda m: setattr(m, "norm", type("LlamaRMSNorm", (RMSNorm,), {})()),
    "own forward": lambda m: setattr(m.norm, "forward", torch.tanh),
    "eps": lambda m: setattr(m.layers[0].input_layernorm, "variance_epsilon", 1.0),
    "weight": lambda m: setattr(m.norm, "weight", torch.nn.Parameter(-m.norm.weight)),
    "frequencies": lambda m: m.rotary_emb.inv_freq.mul_(0.5),
    "factor": lambda m: setattr(m.rotary_emb, "attention_scaling", 1.5),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_the_model_count(change, patch_first):
    model = random_model("llama").float()
    patched, unchanged = copy.deepcopy(model), model(TOKENS).logits
    if patch_first:
        patch_model(patched)(TOKENS)
    for each in (model, patched):
        CHANGES[change](each.model)
    assert_alike(patched if patch_first else patch_model(patched), model)
    assert error_of(model(TOKENS).logits, unchanged) > 0.02


def test_dtypes_and_autocast(one_device, ops):
    """Qwen3's norms of Q and K meet float32 weights with half-precision rows."""
    model, tokens = random_model("qwen3", one_device), TOKENS.to(one_device)
    patched = patch_model(copy.deepcopy(model))
    for dtype in (torch.float16, torch.float32):
        assert_alike(patched.to(dtype), model.to(dtype), tokens)
    patched.set_attn_implementation("dispatcher")
    with torch.autocast(one_device, torch.float16):
        assert_alike(patched, model, tokens)
    assert (ops.count("reduce"), ops.count("rope")) == (3 * 9, 3 * 2)


@pytest.mark.parametrize("patch_first", [False, True])
def test_layer_that_is_offloaded_to_disk(tmp_path, ops, patch_first):
    accelerate = pytest.importorskip("accelerate")
    model = random_model("llama").float()
    patched = patch_model(copy.deepcopy(model)) if patch_first else copy.deepcopy(model)
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.layers.0", "model.rotary_emb"), "cpu")
    places |= {"model.layers.1": "disk", "model.norm": "disk"}
    patch_model(accelerate.dispatch_model(patched, places, main_device="cpu", offload_dir=tmp_path))
    assert patched.model.norm.weight.is_meta
    assert_alike(patched, model)
    assert (ops.count("reduce"), ops.count("rope")) == (5, 2)


def test_saved_whole_and_loaded_in_a_new_process(tmp_path):
    model = random_model("llama").half()
    torch.save((on_our_kernels(model), TOKENS), tmp_path / "model.pt")
    program = (
        "import torch; model, tokens = torch.load('model.pt', weights_only=False)\n"
        "with torch.no_grad(): torch.save(model(tokens).logits, 'logits.pt')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert error_of(torch.load(tmp_path / "logits.pt"), model(TOKENS).logits) < CLOSE[torch.float16]


@pytest.mark.parametrize("name", ["norm", "rotary_emb"])
def test_a_class_that_is_redefined_after_patching(monkeypatch, name):
    model = random_model("llama").float()
    patched, unchanged = patch_model(copy.deepcopy(model)), model(TOKENS).logits
    kind = type(getattr(model.model, name))
    forward = kind.forward

    def redefined(*arguments, **options):
        output = forward(*arguments, **options)
        return output[::-1] if isinstance(output, tuple) else -output

    monkeypatch.setattr(kind, "forward", redefined)
    assert error_of(model(TOKENS).logits, unchanged) > 0.01
    assert_alike(patched, model)
