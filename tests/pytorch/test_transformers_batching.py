"""`generate_batch` gives each prompt the logits that it has alone."""

import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")

from dispatcher import UnsupportedError  # noqa: E402
from dispatcher.transformers import attention, register  # noqa: E402
from tests.pytorch.serving import assert_serves_each_as_if_alone, batching, served  # noqa: E402
from tests.pytorch.tiny_models import SMOLLM2_SIZES, on_our_kernels, random_model, real_smollm2  # noqa: E402

pytestmark = pytest.mark.usefixtures("registered")

SMALL = {"num_blocks": 256, "max_batch_tokens": 64}


def random_prompts(count, longest):
    return [torch.randint(2, 300, (1 + index * 7 % longest,)).tolist() for index in range(count)]


@pytest.fixture
def kinds(monkeypatch):
    """Of the kernel's calls. None of them may have a bias."""
    seen, attend = set(), attention._attend

    def spy(*a, **options):
        kinds = {"bias": 3, "packed": 11, "paged": 14}
        seen.update(kind for kind, place in kinds.items() if (*a, None, None)[place] is not None)
        return attend(*a, **options)

    monkeypatch.setattr(attention, "_attend", spy)
    return seen


def test_32_prompts_of_mixed_lengths(one_device, kinds):
    """Few tokens fit a step, so prompts are cut and meet others' decoding. Two share their first pages."""
    model, prompts = random_model("llama", one_device), random_prompts(32, 20)
    prompts[31] = prompts[17][:17] + prompts[31]
    ours = on_our_kernels(model)
    assert_serves_each_as_if_alone(model, ours, prompts, 4, batching(8, **SMALL))
    assert kinds == {"packed", "paged"}
    assert ours.config._attn_implementation == "dispatcher"


FAMILIES = {
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 4},
}


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_windows_softcap_and_sinks(one_device, family, kinds):
    model = random_model(family, one_device, **FAMILIES[family])
    assert_serves_each_as_if_alone(
        model, on_our_kernels(model), random_prompts(8, 20), 5, batching(8, **SMALL)
    )
    assert kinds == {"packed"}


def test_the_device_is_awaited_between_clearing_the_inputs_and_the_first_batch(monkeypatch):
    inputs, steps = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs, []

    def noted(name):
        real = getattr(inputs, name)
        return lambda *given, **named: steps.append(name) or real(*given, **named)

    for name in ("reset", "prepare_batch_tensors"):
        monkeypatch.setattr(inputs, name, noted(name))
    monkeypatch.setattr(torch.cpu, "synchronize", lambda *_: steps.append("wait"))
    served(on_our_kernels(random_model("llama")), [[1, 5, 7]], 1, batching(8, **SMALL))
    assert steps[steps.index("reset") :][:3] == ["reset", "wait", "prepare_batch_tensors"]


def test_a_busy_default_stream_spoils_no_batch(gpu, monkeypatch):
    inputs = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    reset = inputs.reset
    monkeypatch.setattr(inputs, "reset", lambda self: torch.cuda._sleep(2**28) or reset(self))
    model = random_model("llama", gpu)
    assert_serves_each_as_if_alone(
        model, on_our_kernels(model), random_prompts(8, 20), 5, batching(8, **SMALL)
    )


def test_a_model_with_a_bias_of_its_own_is_refused():
    model = on_our_kernels(random_model("doge"), patch=False)
    with pytest.raises(AssertionError, match="DogeAttention has a bias"):
        served(model, [[1, 5, 7]], 2, batching(8, **SMALL))


def test_a_model_that_ignores_the_window_of_its_config_is_refused():
    """The cache would drop keys that it sees, as it does Moshi's."""
    model = on_our_kernels(random_model("llama", sliding_window=6), patch=False)
    with pytest.raises(UnsupportedError, match="another window"):
        served(model, [[1, 5, 7]], 2, batching(8, **SMALL))


@pytest.mark.parametrize(
    ("family", "fields"),
    [("llama", {"is_causal": False}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_a_model_whose_prompts_see_later_tokens_is_refused(family, fields):
    model = on_our_kernels(random_model(family, num_hidden_layers=1, **fields), patch=False)
    with pytest.raises(UnsupportedError, match="is not causal"):
        served(model, [[1, 5, 7]], 2, batching(8, **SMALL))


def test_a_model_that_changes_its_cached_values_cannot_decode_from_the_pages():
    model, prompts = random_model("diffllama"), random_prompts(3, 20)
    ours = on_our_kernels(model, patch=False)
    if "cache" not in inspect.signature(model.forward).parameters:  # Both of its calls would write the cache.
        with pytest.raises(UnsupportedError, match="no layer of the cache to itself"):
            served(ours, prompts, 3, batching(8, max_blocks_per_request=0, **SMALL))
        return
    with pytest.raises(AssertionError, match="set max_blocks_per_request=0"):
        served(ours, prompts, 3, batching(8, **SMALL))
    assert_serves_each_as_if_alone(model, ours, prompts, 3, batching(8, max_blocks_per_request=0, **SMALL))


@pytest.mark.sweep
def test_padded_steps_and_the_check(one_device):
    """A compiled step is padded as a graph's is: with tokens of no sequence, and sequences of no token."""
    model, compiling = (
        random_model("llama", one_device),
        transformers.CompileConfig(backend="eager", mode=None),
    )
    sizes = {"q_padding_interval_size": 32, "kv_padding_interval_size": 256, "use_cuda_graph": False}
    config = batching(8, decode_compile_config=compiling, **sizes, **SMALL)
    register(check="full")
    with torch.compiler.set_stance("force_eager"):  # Which keeps the padding, and spares a minute.
        assert_serves_each_as_if_alone(model, on_our_kernels(model), random_prompts(3, 20), 3, config)


def test_smollm2s_architecture_in_cuda_graphs(gpu, kinds):
    model = random_model("llama", gpu, **SMOLLM2_SIZES)
    config = batching(256, num_blocks=256, max_batch_tokens=1024)
    prompts = [each * (1 + index % 4) for index, each in enumerate(random_prompts(32, 150))]
    assert_serves_each_as_if_alone(model, on_our_kernels(model), prompts, 16, config)
    assert kinds == {"packed", "paged"}


@pytest.mark.sweep
def test_smollm2(one_device):
    model, tokenizer = real_smollm2()
    text = (
        "The capital of France is Paris, and the capital of Italy is Rome. Both are very old cities, which "
        "millions of people visit each year to see their churches, museums and markets, and to eat well."
    )
    tokens = tokenizer(text).input_ids
    prompts = [tokens[index : index + 1 + index * 5 % 11] for index in range(32)]
    model = model.to(one_device)
    assert_serves_each_as_if_alone(model, on_our_kernels(model), prompts, 3, batching(8, **SMALL))
