"""A patched model does what the unpatched one does, whatever was done to it before or after."""

import copy
import functools
import importlib
import itertools
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

from dispatcher import Dispatcher, UnsupportedError  # noqa: E402
from dispatcher.transformers import patch_model, unpatch_model  # noqa: E402
from tests.pytorch.tiny_models import error_of, on_our_kernels, random_model  # noqa: E402

pytestmark = pytest.mark.usefixtures("registered")

TOKENS = torch.arange(2, 22)[None]
CLOSE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}


@pytest.fixture
def ops(monkeypatch):
    """The op of each call of our kernels."""
    seen, call = [], Dispatcher.__call__
    monkeypatch.setattr(Dispatcher, "__call__", lambda *a, **o: seen.append(a[0].config.op) or call(*a, **o))
    return seen


def assert_alike(patched, model, tokens=TOKENS):
    got, expected = patched(tokens).logits, model(tokens).logits
    assert got.dtype == expected.dtype
    assert error_of(got, expected) < CLOSE[got.dtype]


EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The fields, and the norms in each layer.
FAMILIES = {
    "gemma3_text": ({"layer_types": ["sliding_attention", "full_attention"]}, 6),
    "gemma": ({}, 2),
    "gemma2": ({}, 4),
    "phi3": ({"partial_rotary_factor": 0.75}, 2),
    "olmo": ({}, 2),
    "olmo2": ({}, 4),
    "olmo3": ({}, 4),
    "granite": ({}, 2),
    "cohere": ({}, 1),
    "glm4": ({}, 4),
    "smollm3": ({}, 2),
    "mixtral": (EXPERTS, 2),
    "qwen2_moe": (EXPERTS | {"shared_expert_intermediate_size": 16}, 2),
    "qwen3_moe": (EXPERTS, 4),
    "olmoe": (EXPERTS | {"head_dim": 32}, 4),
    "granitemoe": (EXPERTS, 2),
    "gpt_oss": (EXPERTS, 2),
}


@pytest.mark.one_in(len(FAMILIES))
@pytest.mark.filterwarnings("error:our kernels")
@pytest.mark.parametrize("family", FAMILIES)
def test_family_runs_every_norm_and_rotation_on_our_kernels(one_device, family, ops):
    fields, norms = FAMILIES[family]
    model, tokens = random_model(family, one_device, **fields).float(), TOKENS.to(one_device)
    patched = patch_model(copy.deepcopy(model))
    assert_alike(patched, model, tokens)
    assert (ops.count("reduce"), ops.count("rope")) == (2 * norms + 1, 2)


RISING = {"long_factor": [2.0 + pair for pair in range(32)], "short_factor": [1.5] * 32}
SCALINGS = {
    "longrope": {"original_max_position_embeddings": 16, "factor": 4.0, **RISING},
    "yarn": {"original_max_position_embeddings": 4, "factor": 4.0},
    "dynamic": {"factor": 4.0},
    "linear": {"factor": 4.0},
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", SCALINGS)
def test_scaled_rope_within_and_beyond_the_trained_length(kind, ops):
    scaling = {"rope_type": kind, "rope_theta": 1e4, **SCALINGS[kind]}
    model = random_model("llama", rope_parameters=scaling, max_position_embeddings=16).float()
    patched, tokens = patch_model(copy.deepcopy(model)), TOKENS[:, :6].repeat(2, 1)
    for start in (3, 50, 0):
        positions = torch.arange(6) * torch.tensor([[1], [2]]) + start
        got, expected = (each(tokens, torch.ones(2, 6), positions).logits for each in (patched, model))
        assert error_of(got, expected) < CLOSE[torch.float32]
    assert ops.count("rope") == 6


def test_module_that_computes_something_else_is_left_alone_and_named(monkeypatch, ops):
    """As if a later transformers clamped its rows, and turned the other way."""
    model = random_model("granite").float()
    modeling, norm = sys.modules[type(model).__module__], type(model.model.norm)
    forward = norm.forward
    monkeypatch.setattr(norm, "forward", functools.wraps(forward)(lambda m, x: forward(m, x.clamp(max=1e3))))
    monkeypatch.setattr(modeling, "rotate_half", lambda x: x.roll(x.shape[-1] // 2, -1))
    with pytest.raises(UnsupportedError, match="has no RMSNorm or rotary module"):
        patch_model(model)
    monkeypatch.setattr(norm, "forward", forward)
    with pytest.warns(UserWarning, match="do not compute GraniteRotaryEmbedding"):
        patch_model(model)(TOKENS)
    assert set(ops) == {"reduce"}


@pytest.mark.one_in(4)
@pytest.mark.parametrize("kind", ["t5.T5LayerNorm", "llama.LlamaRMSNorm", "gemma.GemmaRMSNorm"])
def test_output_has_the_dtype_that_the_module_gives(kind, ops):
    """T5 in float16 keeps some layers in float32, and its norms bring the result back."""
    family, name = kind.split(".")
    norm = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(64)
    patched = patch_model(copy.deepcopy(norm))
    for of_input, of_weight in itertools.product([torch.float32, torch.bfloat16], repeat=2):
        x = torch.randn(3, 64).to(of_input)
        got, expected = (each.to(of_weight)(x) for each in (patched, norm))
        assert got.dtype == expected.dtype and error_of(got, expected) < CLOSE[torch.bfloat16]
    assert len(ops) == 4


def test_norm_whose_weight_is_away_is_left_alone():
    """As under ZeRO-3. With no element, Gemma's `1 + weight` would pass for `weight`."""
    model = random_model("gemma").float()
    patched = copy.deepcopy(model)
    patched.model.norm.weight.data = torch.empty(0)
    with pytest.warns(UserWarning, match="do not compute GemmaRMSNorm"):
        patch_model(patched)
    patched.model.norm.weight.data = model.model.norm.weight.data
    assert_alike(patched, model)


def test_unpatching_gives_the_model_back(ops):
    model = random_model("llama")
    kinds, before, state = list(map(type, model.modules())), model(TOKENS).logits, torch.get_rng_state()
    assert unpatch_model(patch_model(patch_model(model))) is model
    assert list(map(type, model.modules())) == kinds and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(TOKENS).logits, before) and not ops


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


@pytest.mark.sweep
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
