"""A model's mask and packed offsets mean here what they mean under `eager` and `sdpa`."""

import copy
import itertools

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402
from transformers.masking_utils import (  # noqa: E402
    create_causal_mask,
    create_chunked_causal_mask,
    create_sliding_window_causal_mask,
)

from dispatcher import Dispatcher, InputError, UnsupportedError  # noqa: E402
from dispatcher.transformers import attention  # noqa: E402
from tests.pytorch.tiny_models import error_of, left_padded, on_our_kernels, random_model  # noqa: E402

pytestmark = pytest.mark.usefixtures("registered")

CLOSE, FAR = 0.01, 0.1
LLAMA4 = {"attention_chunk_size": 8, "num_local_experts": 1, "intermediate_size_mlp": 128}


def both(family="llama", device="cpu", reference="eager", **fields):
    """In float16, whose noise is well below `CLOSE`."""
    model = random_model(family, device, **fields).half()
    model.set_attn_implementation(reference)
    return model, on_our_kernels(model, patch=False)


def mask_for(model, padding):
    embeddings = torch.empty(*padding.shape, 1, dtype=model.dtype, device=padding.device)
    return create_causal_mask(model.config, embeddings, padding, None)


@pytest.fixture
def calls(monkeypatch):
    """The number of keys, the bias's shape, the mask and the window of each kernel call."""
    seen, attend = [], attention._attend

    def spy(*a, **_):
        seen.append((a[1].shape[2], None if a[3] is None else tuple(a[3].shape), *a[5:7]))
        return attend(*a)

    monkeypatch.setattr(attention, "_attend", spy)
    return seen


PREFIX = (..., slice(10), slice(10))
EDITS = {
    "item": lambda mask: mask.__setitem__(PREFIX, True),
    "view": lambda mask: mask[PREFIX].fill_(True),
    "data": lambda mask: mask.data[PREFIX].fill_(True),
    "numpy": lambda mask: mask.numpy()[PREFIX].fill(True),
    "dlpack": lambda mask: torch.from_dlpack(mask)[PREFIX].fill_(True),
    "out": lambda mask: torch.eq(torch.ones(mask.shape), 1, out=mask),
    "moved": lambda mask: mask.to("cpu")[PREFIX].fill_(True),
    "replaced": lambda mask: setattr(mask, "data", torch.ones(mask.shape, dtype=torch.bool)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_mask_that_is_edited_in_place_after_its_first_use(edit, mode):
    tokens, padding = left_padded([20, 17], 0, "cpu")

    def before_and_after(model):
        mask = mask_for(model, padding)
        before = model(tokens, attention_mask=mask).logits
        EDITS[edit](mask)
        return before[:, 3:], model(tokens, attention_mask=mask).logits[:, 3:]

    models = both(reference="sdpa")
    with mode():
        expected, got = map(before_and_after, models)
    assert max(map(error_of, got, expected)) < CLOSE < FAR < error_of(*expected)


def test_mask_that_a_hook_edits_between_layers(one_device):
    """Padded on the right, because `sdpa`'s kernels differ in what they give a query that sees no key."""
    tokens, padding = (each.flip(1) for each in left_padded([20, 17], 0, one_device))
    models = both(device=one_device, reference="sdpa")
    unedited = models[0](tokens, attention_mask=padding).logits
    for model in models:
        model.model.layers[1].register_forward_pre_hook(
            lambda _, __, options: EDITS["item"](options["attention_mask"]), with_kwargs=True
        )
    expected, got = (model(tokens, attention_mask=padding).logits for model in models)
    assert error_of(got, expected) < CLOSE < FAR < error_of(unedited, expected)


def test_mask_keeps_the_padding_that_it_was_made_from():
    tokens, padding = left_padded([20, 5], 0, "cpu")
    model, ours = both()
    reused = padding.bool()
    mask = mask_for(ours, reused)
    reused.fill_(True)
    expected = model(tokens, attention_mask=padding).logits[:, 15:]
    for each in (mask, copy.deepcopy(mask)):
        assert error_of(ours(tokens, attention_mask=each).logits[:, 15:], expected) < CLOSE


def test_mask_from_before_a_graph_is_refused_unless_it_has_memory(gpu):
    """Or else the graph would keep the mask's form, and miss what is copied into it later."""
    _, ours = both(device=gpu)
    mask = mask_for(ours, left_padded([20, 5], 0, gpu)[1])
    q = torch.randn(2, 4, 20, 64, dtype=torch.float16, device=gpu)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        q.add_(0)
        with pytest.raises(UnsupportedError, match="before this CUDA graph"):
            attention._attention(ours.model.layers[0].self_attn, q, q, q, mask)


@pytest.mark.parametrize(
    ("family", "fields", "lengths", "static", "call"),
    [
        ("llama", {}, [20, 20], False, (20, None, "bottom_right", None)),
        ("llama", {}, [20, 5], True, (20, (2, 1, 1, 20), "bottom_right", None)),
        ("mistral", {"sliding_window": 8}, [20, 5], False, (20, (2, 1, 1, 20), "bottom_right", 7)),
    ],
)
def test_ordinary_masks_become_the_kernels_own(calls, family, fields, lengths, static, call):
    tokens, padding = left_padded(lengths, 0, "cpu")
    _, ours = both(family, **fields)
    cache = transformers.StaticCache(ours.config, 30) if static else None
    with torch.inference_mode():
        ours(tokens, padding, None, cache)
    assert calls == [call] * 2


@pytest.fixture
def kernels(monkeypatch):
    """The mask, the window, the bias's rows and any first length of each call that runs, compiled or not."""
    seen, call = [], Dispatcher.__call__

    def spy(self, *tensors, **operands):
        if self.config.op == "fmha":
            bias, lengths = operands.get("bias"), operands.get("seqlens_k")
            rows, length = (
                None if bias is None else bias.shape[2],
                None if lengths is None else int(lengths[0]),
            )
            seen.append((self.config.mask, self.config.window_left, rows, length))
        return call(self, *tensors, **operands)

    monkeypatch.setattr(Dispatcher, "__call__", spy)
    return seen


@pytest.mark.one_in(4)
@pytest.mark.parametrize("window", [40, None])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_generate_reads_only_the_filled_part_of_a_static_cache(one_device, kernels, backend, window):
    tokens, padding = left_padded([20, 5], 0, one_device)
    model, ours = both("mistral", one_device, sliding_window=window)
    if backend:
        ours.forward = torch.compile(ours.forward, fullgraph=True, backend=backend)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    options["max_cache_len"] = 30
    got = ours.generate(
        tokens, attention_mask=padding, cache_implementation="static", disable_compile=True, **options
    )
    left = window and window - 1
    assert kernels[::2] == [("bottom_right", left, 1, length) for length in (None, 21, 22, 23)]
    expected = model(got.sequences[1:, 15:-1]).logits[0, -4:]
    assert error_of(torch.stack(got.logits)[:, 1], expected) < CLOSE


def test_generate_with_a_static_cache_in_its_own_compiled_graphs(gpu):
    tokens, padding = left_padded([20, 5], 0, gpu)
    model, _ = both(device=gpu, num_hidden_layers=1)
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    options["compile_config"] = transformers.CompileConfig(fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        got = on_our_kernels(model).generate(
            tokens, attention_mask=padding, cache_implementation="static", **options
        )
    expected = model(got.sequences[1:, 15:-1]).logits[0, -8:]
    assert error_of(torch.stack(got.logits)[:, 1], expected) < CLOSE


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    ("how", "call"),
    [
        ("window", ("bottom_right", 7, 1, None)),
        ("cache", ("bottom_right", None, None, 20)),
        ("packed", ("bottom_right", None, None, None)),
        ("edited", ("no", None, 20, None)),
        ("broken", None),
    ],
)
def test_masks_that_a_compiled_model_makes(one_device, kernels, how, call):
    tokens, padding = (each.flip(1) for each in left_padded([20, 17], 0, one_device))
    models = both("mistral", one_device, "sdpa", sliding_window=8 if how == "window" else None)
    hooks = {
        "edited": lambda _, __, options: EDITS["item"](options["attention_mask"]),
        "broken": lambda *_: torch._dynamo.graph_break(),
    }

    def logits(model, run):
        options = {"attention_mask": padding, "use_cache": False}
        if how == "packed":
            options = {"position_ids": torch.arange(20, device=one_device)[None] % 12, "use_cache": False}
        if how in hooks:
            model.model.layers[0].register_forward_pre_hook(hooks[how], with_kwargs=True)
        if how != "cache":
            return run(tokens, **options).logits
        cache = transformers.StaticCache(model.config, 30)
        model(tokens[:, :15], None, None, cache)
        return run(tokens[:, 15:], None, None, cache).logits

    backend = "eager" if how == "edited" else "aot_eager"  # AOTAutograd cannot edit transformers' own mask.
    compiled = torch.compile(models[1], fullgraph=how != "broken", backend=backend)
    assert error_of(logits(models[1], compiled), logits(models[0], models[0])) < CLOSE
    assert call is None or kernels[-2:] == [call] * 2


MAKERS = {
    "prefix": create_causal_mask,
    "chunks": create_chunked_causal_mask,
    "images and a window": create_sliding_window_causal_mask,
}


@pytest.mark.one_in(12, start=1)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("past", [0, 6])
@pytest.mark.parametrize("kind", MAKERS)
def test_prefix_and_chunked_masks_are_never_built(one_device, kernels, kind, past, compiled):
    """Left-padded, and after `past` tokens in a static cache."""
    tokens, padding = left_padded([20, 17], 0, one_device)
    blocks = torch.full_like(tokens, -1)
    blocks[0, 7:12], blocks[1, 8:11], blocks[1, 13:19] = 0, 0, 1
    extra = {} if kind == "chunks" else {"block_sequence_ids": blocks}

    def logits(model, run):
        config, cache = copy.copy(model.config), transformers.StaticCache(model.config, 30) if past else None
        config.sliding_window, config.attention_chunk_size = 3, 8
        if past:
            model(tokens[:, :past], padding[:, :past], None, cache)

        def step(new):
            embeddings = model.model.embed_tokens(new)
            mask = MAKERS[kind](config, embeddings, padding, cache, **extra)
            return model(new, mask, None, cache, use_cache=bool(past)).logits

        return run(step)(tokens[:, past:])[:, 3:]

    model, ours = both(device=one_device, reference="sdpa")
    run = torch.compile(fullgraph=True, backend="aot_eager") if compiled else lambda step: step
    expected = logits(model, lambda step: step)
    assert error_of(logits(ours, run), expected) < CLOSE
    assert error_of(model(tokens, padding).logits[:, past + 3 :], expected) > FAR
    assert kernels[-1][:3] == ("bottom_right" if kind == "chunks" else "no", None, 1)


def one_row_of_documents(make):
    return make(1, position_ids=torch.arange(20)[None] % 7)


def one_row_with_a_prefix(make):
    return make(1, block_sequence_ids=torch.where(torch.arange(20)[None] < 9, 0, -1))


def documents_in_several_pieces(make):
    documents = torch.arange(40).view(2, 20) // 5 % 2
    return make(2, and_mask_function=masking_utils.packed_sequence_mask_function(documents))


def blocks_that_change_before_the_mask_is_built(make):
    blocks = torch.full((2, 20), -1)
    mask = make(2, block_sequence_ids=blocks)
    blocks.zero_()
    return mask.clone()


@pytest.mark.parametrize(
    "mask_of",
    [
        one_row_of_documents,
        one_row_with_a_prefix,
        documents_in_several_pieces,
        blocks_that_change_before_the_mask_is_built,
    ],
)
def test_masks_that_a_caller_makes(mask_of):
    tokens, _ = left_padded([20, 20], 0, "cpu")

    def logits(model):
        def make(rows, **options):
            return create_causal_mask(model.config, torch.empty(rows, 20, 1).half(), None, None, **options)

        return model(tokens, mask_of(make)).logits

    expected, got = map(logits, both(num_hidden_layers=1))
    assert error_of(got, expected) < CLOSE


@pytest.mark.sweep
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("family", "mask"), [("llama", "bottom_right"), ("doge", "no")])
def test_exported_model_keeps_its_causal_mask_unless_it_reads_it(kernels, family, mask, strict):
    model, (tokens, padding) = (
        random_model(family, num_hidden_layers=1).half(),
        left_padded([20, 17], 0, "cpu"),
    )
    lengths = {1: torch.export.Dim.DYNAMIC}
    shapes = {"input_ids": lengths, "attention_mask": lengths, "use_cache": None}
    inputs = {"input_ids": tokens, "attention_mask": padding, "use_cache": False}
    program = torch.export.export(on_our_kernels(model), (), inputs, dynamic_shapes=shapes, strict=strict)
    inputs |= {"input_ids": tokens[:, :9], "attention_mask": padding[:, :9]}
    assert error_of(program.module()(**inputs).logits[:, 3:], model(**inputs).logits[:, 3:]) < CLOSE
    assert kernels[-1][0] == mask


@pytest.mark.sweep
def test_layers_that_are_compiled_one_by_one(one_device):
    tokens, padding = left_padded([20, 5], 0, one_device)
    model, _ = both(device=one_device)
    ours = on_our_kernels(model)
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    for rows in ([0, 1], [1, 0]):
        inputs = {"input_ids": tokens[rows], "attention_mask": padding[rows], "use_cache": False}
        assert error_of(ours(**inputs).logits[:, 15:], model(**inputs).logits[:, 15:]) < CLOSE


def test_decoder_layer_called_alone_with_no_mask_is_causal():
    """As under `sdpa`. After a cache, the last query sees every key."""
    _, ours = both()
    q, k, v = torch.randn(1, 4, 3, 64).half(), *torch.randn(2, 1, 4, 9, 64).half()
    got, _ = attention._attention(ours.model.layers[0].self_attn, q, k, v, None)
    visible = torch.ones(3, 9, dtype=torch.bool).tril(6)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), visible)
    assert error_of(got.transpose(1, 2), expected) < CLOSE


@pytest.mark.parametrize("family", ["llama", "stablelm"])
def test_decoder_made_bidirectional_by_its_config(family):
    """StableLM does not pass the keyword down."""
    tokens, _ = left_padded([20], 0, "cpu")
    model, ours = both(family, is_causal=False, head_dim=32)
    assert error_of(ours(tokens).logits, model(tokens).logits) < CLOSE


def offsets(*values, device="cpu", dtype=torch.int32):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(values, dtype=dtype, device=device))


@pytest.mark.parametrize("how", ["plain", "positions", "padding", "spare", "window", "int64", "compiled"])
def test_packed_sequences_are_each_as_if_alone(one_device, how):
    model, ours = both("mistral", one_device, sliding_window=6 if how == "window" else None)
    tokens, _ = left_padded([24], 0, one_device)
    parts = tokens[:, :21].split([9, 1, 11], 1)
    expected = torch.cat([model(part).logits for part in parts], 1)
    options = offsets(
        0, 9, 10, 10, 21, device=one_device, dtype=torch.int64 if how == "int64" else torch.int32
    )
    if how == "padding":
        options["attention_mask"] = (torch.arange(24, device=one_device) < 21)[None]
    elif how != "spare":
        tokens = tokens[:, :21]
    if how == "positions":
        positions = torch.cat([torch.arange(part.shape[1], device=one_device) for part in parts])
        options |= {"position_ids": positions[None], "use_cache": False}
    if how == "compiled":
        ours, options["use_cache"] = torch.compile(ours, fullgraph=True, backend="aot_eager"), False
    assert error_of(ours(tokens, **options).logits[:, :21], expected) < CLOSE
    assert error_of(model(tokens).logits[:, :21], expected) > FAR


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lengths", [[12, 8], [5, 7, 8]])
def test_sequences_packed_by_positions_and_by_offsets(one_device, kernels, lengths, compiled):
    """The offsets may cut them further, and the layer be compiled alone."""
    (model, ours), (tokens, _) = (
        both(device=one_device, num_hidden_layers=1),
        left_padded([20], 0, one_device),
    )
    if compiled:
        ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    options = offsets(*itertools.accumulate([0, *lengths]), device=one_device)
    got = ours(
        tokens, position_ids=torch.arange(20, device=one_device)[None] % 12, use_cache=False, **options
    )
    assert (
        error_of(got.logits, torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1)) < CLOSE
    )
    assert kernels == [("bottom_right", None, None, None)]


def test_packed_sequences_that_cannot_be_kept_apart_are_refused():
    (_, ours), (tokens, padding) = both(), left_padded([12, 9], 0, "cpu")
    (cache,) = [each for each in ours(tokens[:1]).values() if isinstance(each, transformers.Cache)]
    with pytest.raises(UnsupportedError, match="a cache makes 24 keys"):
        ours(tokens[:1], None, None, cache, **offsets(0, 5, 12))
    with pytest.raises(InputError, match="cu_seq_lens_k is None"):
        ours(tokens[:1], cu_seq_lens_q=torch.tensor([0, 5, 12]))
    with pytest.raises(InputError, match="rise from 0 to the 24 tokens"):
        ours(tokens, padding, **offsets(0, 12, 21))

    class Forgetful(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, *arguments, cu_seq_lens_q, cu_seq_lens_k, **options):
            return self.layer(*arguments, **options)

    ours(tokens[:1], **offsets(0, 5, 12))
    ours.model.layers = torch.nn.ModuleList(map(Forgetful, ours.model.layers))
    with pytest.raises(UnsupportedError, match="does not hand cu_seq_lens_q to its attention"):
        ours(tokens[:1], **offsets(0, 5, 12))


def test_packed_sequences_count_their_positions_from_their_own_start():
    (model, ours), (tokens, _) = both("gpt2"), left_padded([12], 0, "cpu")
    expected = torch.cat([model(part).logits for part in tokens.split([5, 7], 1)], 1)
    assert error_of(ours(tokens, **offsets(0, 5, 12)).logits, expected) < CLOSE


@pytest.mark.parametrize(
    ("family", "fields", "error", "words"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, UnsupportedError, "Conv1d would run across"),
        ("llama4_text", LLAMA4, UnsupportedError, "chunks of 8 tokens would run across"),
        ("roberta", {"is_decoder": True}, InputError, "position_ids is missing"),
    ],
)
def test_packed_sequences_that_would_meet_outside_attention_are_refused(family, fields, error, words):
    with pytest.raises(error, match=words):
        both(family, **fields)[1](torch.ones(1, 12).long(), **offsets(0, 5, 12))
