"""Models on our kernels are as close to their float32 run as with transformers' own bf16 attention."""

import copy
import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")

from dispatcher import InputError, MismatchError, UnsupportedError, setup_dispatcher  # noqa: E402
from dispatcher.transformers import attention, patch_model, register  # noqa: E402
from tests.pytorch.tiny_models import (  # noqa: E402
    SMOLLM2_SIZES,
    left_padded,
    on_our_kernels,
    random_model,
    real_smollm2,
)
from tests.support import planted  # noqa: E402

pytestmark = pytest.mark.usefixtures("registered")


def logits_of(model, tokens, mask, chunks, static=False):
    """Feeds the tokens through the KV cache, in chunks of these lengths."""
    cache = transformers.StaticCache(model.config, sum(chunks) + 5) if static else None
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    positions, parts, start = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for length in chunks:
        new, start = slice(start, start + length), start + length
        output = model(
            tokens[:, new],
            attention_mask=mask[:, :start],
            position_ids=positions[:, new],
            **{cache_name: cache},
        )
        (cache,) = [each for each in output.values() if isinstance(each, transformers.Cache)]
        parts.append(output.logits.float())
    # A shift of all of a token's logits changes no probability, and its noise varies wildly between tokens.
    logits = torch.cat(parts, 1)
    return logits - logits.mean(-1, keepdim=True)


def assert_within_bf16_noise(model, ours, tokens, mask, chunks, **options):
    """Holds for the prompt and for the later steps, each by itself."""
    truth, own, got = (
        logits_of(each, tokens, mask, chunks, **options)
        for each in (copy.deepcopy(model).float(), model, ours)
    )
    for part in (slice(chunks[0]), slice(chunks[0], None)):
        real = mask[:, part].bool()
        size, noise, error = (x[:, part][real].norm().item() for x in (truth, own - truth, got - truth))
        print(f"relative error {error / size:.2e}; transformers' own in bf16 {noise / size:.2e}")
        assert 0 < error < 1.25 * noise < 0.2 * size


@pytest.fixture(scope="module")
def smollm2():
    return real_smollm2()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("layout", ["emu:gfx942", "emu:sm_80"])
def test_real_model(smollm2, device_of, layout):
    device_of(layout)
    model, tokenizer = smollm2
    text = "The capital of France is Paris, and the capital of Italy is Rome. Both are very old cities."
    tokens = tokenizer(text, return_tensors="pt").input_ids
    chunks = [tokens.shape[1] - 3, 1, 1, 1]
    assert_within_bf16_noise(model, on_our_kernels(model), tokens, torch.ones_like(tokens), chunks)


def test_prefill_and_64_steps_of_a_left_padded_batch(gpu):
    model = random_model("llama", gpu, **SMOLLM2_SIZES)
    tokens, mask = left_padded([300, 17, 150, 1], 64, gpu)
    assert_within_bf16_noise(model, on_our_kernels(model), tokens, mask, [300] + [1] * 64)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("lengths", [[20, 20], [20, 3, 11]])
def test_padding_and_caches(device, lengths, static):
    model = random_model("llama", device)
    tokens, mask = left_padded(lengths, 9, device)
    assert_within_bf16_noise(model, on_our_kernels(model), tokens, mask, [20, 6, 1, 1, 1], static=static)


@pytest.mark.parametrize(
    ("family", "fields", "patch"),
    [
        ("mistral", {"sliding_window": 8}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32}, False),
        ("gpt_oss", {"sliding_window": 8, "num_local_experts": 1, "num_experts_per_tok": 1}, False),
    ],
)
def test_other_families(one_device, family, fields, patch):
    model = random_model(family, one_device, **fields)
    tokens, mask = left_padded([20, 5, 11], 9, one_device)
    assert_within_bf16_noise(model, on_our_kernels(model, patch), tokens, mask, [20, 6, 1, 1, 1])


@pytest.mark.parametrize("family", ["t5", "longt5"])
def test_encoder_decoder_with_position_bias(family):
    """LongT5 knows only additive masks."""
    sizes = {"vocab_size": 300, "d_model": 128, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes)
    tokens, mask = left_padded([20, 5], 0, "cpu")

    def logits(implementation, dtype):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            copy.deepcopy(config), attn_implementation=implementation
        )
        model = model.bfloat16().to(dtype).eval()
        return model(tokens, attention_mask=mask, decoder_input_ids=tokens[:, -5:]).logits.float()

    truth = logits("eager", torch.float32)
    error, noise = ((logits(name, torch.bfloat16) - truth).norm() for name in ("dispatcher", "eager"))
    assert 0 < error < 1.25 * noise


def test_generate_gives_each_padded_prompt_its_own_logits(one_device):
    model = on_our_kernels(random_model("llama", one_device))
    tokens, mask = left_padded([20, 5], 0, one_device)
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    batch = model.generate(tokens, attention_mask=mask, **options)
    alone = model(batch.sequences[1:, 15:-1]).logits[0, -4:].float()
    assert (torch.stack(batch.logits)[:, 1] - alone).norm() < 0.03 * alone.norm()


def test_compiled_model(one_device):
    model = on_our_kernels(random_model("llama", one_device))
    tokens, mask = left_padded([20, 5], 0, one_device)
    traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    got, expected = (each(tokens, attention_mask=mask, use_cache=False).logits for each in (traced, model))
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0.02)


def test_check_names_the_layer_that_goes_wrong(monkeypatch):
    model, tokens = on_our_kernels(random_model("llama")), torch.randint(2, 300, (1, 20))
    unchecked = model(tokens).logits
    register(check="full")
    assert torch.equal(model(tokens).logits, unchecked)

    good = attention.attention_for(torch.bfloat16, 64, 64, "bottom_right", "emu:gfx942", layout="bshd")
    fault = planted("fmha/mfma", "arch/matrix_mfma.h", "mfma<T>(c, b, a)", "mfma<T>(c, a, b)")
    dispatchers = [good, setup_dispatcher(good.config, variant=fault)]
    monkeypatch.setattr(attention, "attention_for", lambda *_, **__: dispatchers.pop(0))
    with pytest.raises(MismatchError, match=r"layer 1 \(LlamaAttention\)") as raised:
        model(tokens)
    assert not raised.value.result.check.passed


def test_patching_leaves_weights_and_other_models_alone():
    model, tokens = random_model("llama"), torch.randint(2, 300, (1, 20))
    before = model(tokens).logits
    patched = patch_model(on_our_kernels(model))
    torch.testing.assert_close(patched.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not any(type(m).__name__ in ("LlamaRMSNorm", "LlamaRotaryEmbedding") for m in patched.modules())
    assert torch.equal(model(tokens).logits, before)


def test_refusals():
    model, tokens = (on_our_kernels(random_model("llama"), False), torch.ones(1, 4).long())
    with pytest.raises(UnsupportedError, match="attention weights"):
        model(tokens, output_attentions=True)
    with pytest.raises(InputError, match="float64"):
        model.double()(tokens)
    with pytest.raises(InputError, match="check"):
        register(check="ful")
    with pytest.raises(UnsupportedError, match="GPT2LMHeadModel has no RMSNorm"):
        patch_model(random_model("gpt2"))
    with pytest.raises(InputError, match="model is 'gpt2'"):
        patch_model("gpt2")


def test_model_with_attention_of_its_own_is_refused():
    """It would take the absent mask of a causal call for no mask at all."""
    config = transformers.BloomConfig(vocab_size=300, hidden_size=64, n_layer=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="dispatcher")
    with pytest.raises(UnsupportedError, match="BloomConfig have attention code of their own"):
        model(torch.ones(1, 4).long())
