"""Each family of transformers matches `eager` or is refused. `make test-models` tries them all."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from dispatcher import UnsupportedError  # noqa: E402
from dispatcher.transformers import attention  # noqa: E402
from tests.pytorch.sweep.judge import judge  # noqa: E402
from tests.pytorch.tiny_models import random_model  # noqa: E402

pytestmark = pytest.mark.usefixtures("registered")

TOKENS = torch.ones(1, 4).long()
MATCHED = {
    "splinter": "mask",  # These two have no `is_causal`,
    "pegasus_x": "mask cache",
    "bridgetower": "mask",  # and these two a wrong one.
    "phi4_multimodal": "mask cache",
    "gemma4": "mask cache packed",  # Its last layers see only the queries of `logits_to_keep`.
    "gpt2": "mask cache packed",
    "bert": "mask packed",
    "vit": "",
    "whisper": "mask cache",
    "qwen2_vl": "mask cache packed",
}


@pytest.mark.parametrize("family", MATCHED)
def test_family_matches_eager(family):
    verdict = judge(family)
    assert verdict.status == "matched", verdict.notes
    assert {"plain", "float16", *MATCHED[family].split()} <= set(verdict.cases)


@pytest.mark.parametrize("family", ["deberta", "deberta_v2", "mpnet", "rag", "superglue", "falcon", "gptj"])
def test_family_that_keeps_to_its_own_attention_in_some_version(family):
    verdict = judge(family)
    is_refused = verdict.status == "refused" and "attention code of their own" in verdict.notes[0]
    assert is_refused or (verdict.status == "matched" and verdict.reached), verdict.notes


@pytest.mark.parametrize("dropped", ["bias", "mask", "offsets"])
def test_the_sweep_finds_a_fault(monkeypatch, dropped):
    attend, faults = (
        attention._attend,
        {"bias": {3: None}, "mask": {5: "no"}, "offsets": {11: None, 12: None}},
    )
    monkeypatch.setattr(
        attention,
        "_attend",
        lambda *a, **_: attend(*(faults[dropped].get(i, each) for i, each in enumerate(a))),
    )
    assert judge("llama").status == "wrong"


def test_switch_of_a_model_with_attention_of_its_own_is_refused_and_changes_nothing():
    config = transformers.DebertaV2Config(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.AutoModel.from_config(config).eval()
    before = model(TOKENS).last_hidden_state
    with pytest.raises(UnsupportedError, match="DebertaV2Config have attention code of their own"):
        model.set_attn_implementation("dispatcher")
    assert torch.equal(model(TOKENS).last_hidden_state, before)


def test_part_with_attention_of_its_own_is_named_and_refused_by_itself():
    def build(kind):
        config = transformers.LongT5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1, num_heads=1)
        return kind._from_config(config, attn_implementation="dispatcher")

    with pytest.warns(UserWarning, match="LocalSelfAttention"):
        build(transformers.LongT5Model)
    with pytest.raises(UnsupportedError, match="attention code of their own"):
        build(transformers.LongT5EncoderModel)(TOKENS)


@pytest.mark.parametrize("by", ["keyword", "config"])
def test_attention_weights_are_refused_where_the_model_keeps_the_keyword_to_itself(by):
    model = random_model("gpt2", output_attentions=by == "config")
    model.set_attn_implementation("dispatcher")
    with pytest.raises(UnsupportedError, match="attention weights"):
        model(TOKENS, **({"output_attentions": True} if by == "keyword" else {}))
    model.set_attn_implementation("eager")
    assert len(model(TOKENS, output_attentions=True).attentions) == 2


def eager_attention_forward(module, query, key, value, attention_mask, head_mask=None, **options):
    """What the file of `OwnAttention` would run under `eager`."""


class OwnAttention(torch.nn.Module):
    pass


def test_keyword_that_only_the_models_own_eager_attention_knows_is_refused():
    q = torch.ones(1, 1, 4, 64).half()
    output, _ = attention._attention(OwnAttention(), q, q, q, None, head_mask=None, labels=TOKENS)
    assert torch.equal(output, q.transpose(1, 2))
    with pytest.raises(UnsupportedError, match="head_mask"):
        attention._attention(OwnAttention(), q, q, q, None, head_mask=torch.zeros(1))
