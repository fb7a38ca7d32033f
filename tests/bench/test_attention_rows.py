"""The peers of the rows for uneven batches and sparse masks do the work that we do."""

import pytest
import torch

from dispatcher import setup_dispatcher
from dispatcher.bench.rows import serving, sparse


def reference(row, inputs):
    return torch.from_numpy(setup_dispatcher(row.ours.config, target="emu").reference(**inputs))


@pytest.fixture
def serving_rows(monkeypatch):
    monkeypatch.setattr(serving, "UNEVEN", {"few": [101, 1, 17]})
    monkeypatch.setattr(serving, "MIXED", [([(5, 40), (3, 3)], 2, 20)])
    return list(serving.rows())


def test_the_even_batch_has_as_many_keys(serving_rows):
    row = serving_rows[0]
    even = row.peers[0].prepare(**row.inputs())
    assert even["seqlens_k"].tolist() == [39, 40, 40]
    assert even["block_table"].unique().numel() == 9 and reference(row, even).isfinite().all()


def test_two_calls_give_what_one_does(serving_rows):
    row = serving_rows[1]
    inputs = row.inputs()
    apart = row.peers[0].prepare(**inputs)
    decodes, prompts = (reference(row, {"k": apart["k"], "v": apart["v"]} | call) for call in apart["calls"])
    torch.testing.assert_close(torch.cat([decodes[:, :, 0], prompts]), reference(row, inputs))


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("index", range(len(sparse.MASKS)))
def test_flex_attention_has_the_same_mask(index):
    mask, row = sparse.MASKS[index], list(sparse.rows())[index]
    shrink = {"doc": lambda x: x[:, ::64], "prefix": lambda x: x // 64, "chosen": lambda x: torch.eye(2) > 0}
    inputs = dict(zip("qkv", torch.randn(3, 1, 1, 256, 128, dtype=torch.bfloat16), strict=True))
    inputs |= {name: shrink[name](tensor) for name, tensor in mask.tensors().items()}
    theirs = row.peers[0].call(**row.peers[0].prepare(**inputs)).double()
    torch.testing.assert_close(theirs, reference(row, inputs), rtol=0, atol=0.03)
