from collections import Counter
from dataclasses import replace

import pytest
import torch

from dispatcher import setup_dispatcher
from dispatcher.bench.request import BenchRequest
from dispatcher.bench.row import Ours
from dispatcher.bench.rows import fmha, fmha_bwd, kv_append
from dispatcher.plugin import get_architecture


@pytest.mark.parametrize("tune", [False, True])
def test_names_tell_rows_and_contenders_apart(tune):
    rows = BenchRequest(tune=tune).rows(get_architecture("sm_90"))
    if tune:
        fields = {(row.group, *(c.name for c in row.contenders if isinstance(c, Ours))) for row in rows}
        assert len(fields) == len({row.group for row in rows}), "two sweeps have one key"
    else:
        assert max(Counter((row.group, row.name) for row in rows).values()) == 1
    for row in rows:
        assert len({each.name for each in row.contenders}) == len(row.contenders)
        assert row.flops or row.bytes or row.clock != "device"


@pytest.fixture
def tiny_rows(monkeypatch):
    """Attention's rows on small tensors."""
    inputs = fmha.Shape.inputs
    monkeypatch.setattr(fmha.Shape, "inputs", lambda shape: inputs(replace(shape, batch=2, keys=48)))
    monkeypatch.setattr(fmha, "_WINDOW", 8)
    monkeypatch.setattr(fmha, "_SOFTCAP", 2.0)
    torch.manual_seed(0)
    return list(fmha.rows())


def arguments(contender, inputs):
    return contender.prepare(**inputs) if contender.prepare else inputs


def reference(ours, inputs):
    return setup_dispatcher(ours.config, target="emu").reference(**arguments(ours, inputs))


@pytest.mark.parametrize("group", ["column-v", "column-v-unaligned", "packed", "paged"])
def test_both_forms_of_our_call_are_the_same_attention(tiny_rows, group):
    row = next(row for row in tiny_rows if row.group == group)
    inputs = row.inputs()
    ours, dense = (torch.from_numpy(reference(each, inputs)) for each in row.contenders)
    torch.testing.assert_close(ours, dense.transpose(1, 2).flatten(0, 1) if group == "packed" else dense)


def test_the_fp8_cache_holds_the_same_keys(tiny_rows):
    row = next(row for row in tiny_rows if row.group == "fp8-paged")
    inputs = row.inputs()
    narrow, wide = (torch.from_numpy(reference(each, inputs)) for each in row.contenders)
    assert 0 < (narrow - wide).norm() / wide.norm() < 0.06


def test_the_appends_peer_writes_what_we_do():
    for row in (row for row in kv_append.rows() if " 1 new" in row.name):
        inputs = row.inputs.func(row.ours.config, 2, 3, 32)
        ours, theirs = reference(row.ours, inputs), arguments(row.peers[0], inputs)
        got = row.peers[0].call(**theirs), theirs["k_cache"], theirs["v_cache"]
        for each, expected in zip(got, map(torch.from_numpy, ours), strict=True):
            assert (each.double() - expected).norm() / expected.norm() < 0.04


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_peers_compute_what_we_do(tiny_rows):
    for row in tiny_rows:
        if row.group in ("modified", "portable-odd", "decode-odd"):
            inputs, peer = row.inputs(), row.peers[-1]
            theirs = peer.call(**arguments(peer, inputs)).double()
            torch.testing.assert_close(
                theirs, torch.from_numpy(reference(row.ours, inputs)), rtol=0, atol=0.03
            )


def test_the_backward_peer_computes_our_gradients(tiny_rows):
    rows = [row for row in fmha_bwd.rows() if row.group == "backward-portable" and "H32/8" in row.name]
    assert len(rows) == 2
    for row in rows:
        inputs, peer = row.inputs(), row.peers[0]
        gradients = zip(peer.call(**arguments(peer, inputs)), reference(row.ours, inputs), strict=True)
        for theirs, ours in gradients:
            torch.testing.assert_close(theirs.double(), torch.from_numpy(ours), rtol=0.02, atol=0.06)
