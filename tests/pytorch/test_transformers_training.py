"""transformers' models train on our kernels as they do on their own code."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from dispatcher import UnsupportedError
from dispatcher.bench.rows import training
from dispatcher.transformers import masks, register
from tests.pytorch.tiny_models import error_of, left_padded, on_our_kernels, random_model

pytestmark = [
    pytest.mark.usefixtures("registered"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
]
ENDS = [0, 7, 8, 30]


def batch_of(kind, device):
    tokens, mask = left_padded([30, 11], 0, device)
    if kind == "padded":  # A row that sees no key has no one right answer, so nothing is learned from it.
        labels = tokens.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
        return {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    ends = torch.tensor(ENDS, device=device)
    positions = torch.cat([torch.arange(n) for n in ends.diff().tolist()])[None].to(device)
    batch = {"input_ids": tokens[:1], "labels": tokens[:1], "position_ids": positions}
    if kind == "offsets":
        batch |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 22, "max_length_k": 22}
    return batch


@torch.enable_grad()
def gradients(model, batch, call=None):
    model.zero_grad()
    loss = (model if call is None else call)(**batch, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: weight.grad for name, weight in model.named_parameters()}


def assert_trains_alike(ours, model, batch, call=None):
    exact = gradients(copy.deepcopy(model).float().train(), batch)
    got, theirs = gradients(ours.train(), batch, call), gradients(model.train(), batch)
    for name, wanted in exact.items():
        floor = 0.04 if 1 < wanted.numel() < 10 else 0.01  # In a few values, eager may be lucky.
        assert error_of(got[name], wanted) < max(2 * error_of(theirs[name], wanted), floor), name


@pytest.mark.parametrize("kind", ["padded", "positions", "offsets"])
@pytest.mark.one_in(2)
def test_gradients_are_as_good_as_eagers(kind, one_device, monkeypatch):
    model = random_model("llama", one_device)
    monkeypatch.setattr(masks, "sdpa_mask", None)  # No mask is built.
    assert_trains_alike(on_our_kernels(model), model, batch_of(kind, one_device))


@pytest.mark.sweep
def test_offsets_that_differ_from_the_positions_both_count():
    model, batch = random_model("llama"), batch_of("offsets", "cpu")
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.tensor([0, 30])
    assert_trains_alike(on_our_kernels(model), model, batch)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.one_in(2)
def test_gradient_checkpointing(reentrant):
    model = random_model("llama")
    ours = on_our_kernels(model)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(ours, model, batch_of("padded", "cpu"))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["padded", "offsets"])
def test_compiled_in_one_graph(kind):
    model = random_model("llama")
    ours = on_our_kernels(model)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_trains_alike(ours, model, batch_of(kind, "cpu"), compiled)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("kind", ["padded", "positions"])
def test_windows_softcap_and_sinks(family, kind):
    experts = {"num_local_experts": 8, "num_experts_per_tok": 8} if family == "gpt_oss" else {}
    model = random_model(family, sliding_window=5, **experts)
    assert_trains_alike(on_our_kernels(model, family in ("qwen3", "mistral")), model, batch_of(kind, "cpu"))


@pytest.mark.sweep
def test_checkpointing_repeats_dropout():
    ours, batch = (
        on_our_kernels(random_model("llama", attention_dropout=0.3)).train(),
        batch_of("padded", "cpu"),
    )
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(gradients(ours, batch))
        ours.gradient_checkpointing_enable()
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    assert runs[0]["loss"] != runs[2]["loss"]


def test_a_check_is_not_dropped_silently():
    register(check="auto")
    with pytest.raises(UnsupportedError, match="is training"):
        gradients(on_our_kernels(random_model("llama")), batch_of("padded", "cpu"))


def test_the_example_follows_sdpa_step_by_step(tmp_path, monkeypatch, capsys):
    random_model("llama", initializer_range=0.05).save_pretrained(tmp_path)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="\0").save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["finetune.py", f"--model={tmp_path}", "--steps=6", "--rate=2e-3"])
    with torch.enable_grad():
        runpy.run_path(Path(__file__).parents[2] / "examples/finetune.py")
    _, ours, theirs = zip(
        *(map(float, row.split()) for row in capsys.readouterr().out.splitlines()[1:]), strict=True
    )
    assert len(ours) == 6 and ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, rel=0.005)


@pytest.mark.sweep
def test_the_benchmarks_contenders_take_the_same_step(monkeypatch):
    sizes = dict(zip(training._LLAMA, (300, 256, 128, 2, 4, 2), strict=True))
    monkeypatch.setattr(training, "_LLAMA", sizes)
    monkeypatch.setattr(training, "_TOKENS", 40)
    (row,), outputs = training.rows(), []
    inputs = row.inputs()
    for contender in row.contenders:
        torch.manual_seed(1)
        with torch.enable_grad():
            outputs.append(contender.call(**contender.prepare(**inputs)))
    assert 0 < max(map(error_of, *outputs)) < row.ours.tolerance / 4
