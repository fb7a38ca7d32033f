"""A packed weight is a tensor and a tag. Users store both."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from dispatcher import InputError, Packed
from dispatcher.core.tensors.dlpack import DLPackTensor
from dispatcher.ops.common.quantized.formats import FORMATS
from tests.core.conftest import remote, remote_cupy  # noqa: F401
from tests.ops.gemv.helpers import Gemv
from tests.support import on_target, to_host

STORED = Path(__file__).parents[2] / "data" / "stored"


def stored(kind):
    """The raw weight, and the packed one. The file is never rewritten."""
    with safe_open(STORED / "packed-v2.safetensors", "numpy") as file:
        return file.get_tensor(f"{kind}.raw"), Packed(file.get_tensor(kind), file.metadata()[kind])


@pytest.mark.parametrize("kind", FORMATS)
def test_the_stored_form_is_still_todays(kind):
    gemv, (raw, packed) = Gemv(kind, "emu").dispatcher, stored(kind)
    today = gemv.pack(raw)
    assert today.tag == packed.tag and np.array_equal(today.data, packed.data)
    assert np.array_equal(gemv.op.unpack(gemv.config, packed.data, packed.tag), raw)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("n", "k"), [(0, 256), (3, 0), (150, 4352)])
def test_unpacking_gives_the_same_bytes(kind, n, k):
    gemv = Gemv(kind, "emu")
    raw, op, config = gemv.inputs(n=n, k=k)["weight"], gemv.dispatcher.op, gemv.dispatcher.config
    assert np.array_equal(op.unpack(config, *op.pack(config, raw, None)), raw)


def test_a_pickle_from_a_gpu_runs_anywhere(target):
    gemv, raw = Gemv("q4_0", target).dispatcher, stored("q4_0")[0]
    packed = gemv.pack(pickle.loads((STORED / "packed-v2.pickle").read_bytes()))
    x = on_target(Gemv("q4_0", target).inputs(k=288)["x"], target)
    assert gemv.verify(gemv(packed, x), on_target(raw, target), x).passed


def test_a_pickle_returns_to_its_device(remote):  # noqa: F811
    raw, packed = stored("q4_0")
    twin = pickle.loads(pickle.dumps(Gemv("q4_0", "remote:1").dispatcher.pack(raw)))
    assert isinstance(twin.data, DLPackTensor) and twin.data.__dlpack_device__()[1] == 1
    assert np.array_equal(to_host(twin.data), packed.data)


def test_a_librarys_weight_stays_its_own(remote, remote_cupy, monkeypatch):  # noqa: F811
    gemv, raw = Gemv("q4_0", "remote"), stored("q4_0")[0]
    packed, x = gemv.dispatcher.pack(remote_cupy.asarray(raw)), gemv.inputs(k=288)["x"]
    assert isinstance(packed.data, remote_cupy.ndarray) and not remote.allocations
    remote_cupy.stream.ptr, remote.log = 7, []
    monkeypatch.setattr(remote, "mark", None)
    y = gemv.dispatcher(packed, remote_cupy.asarray(x))
    assert remote.log == ["gemv_matrix on 7"]
    assert np.array_equal(gemv.dispatcher(packed, x), y.host) and "0 follows 7" in remote.log


def test_any_view_of_the_data_serves():
    gemv, (_, packed) = Gemv("q4_0", "emu:sm_80"), stored("q4_0")
    x, shifted = gemv.inputs(k=288)["x"], np.zeros(packed.data.size + 1, np.uint8)[1:]
    shifted[:] = packed.data.ravel()
    for data in (np.asfortranarray(packed.data), shifted.reshape(packed.data.shape)):
        assert gemv.dispatcher.run(Packed(data, packed.tag), x).check.passed


def test_data_that_does_not_fit_its_tag():
    gemv, (_, packed) = Gemv("q4_0", "emu:sm_80"), stored("q4_0")
    wrong = {
        "has shape": Packed(packed.data[:8], packed.tag),
        "has dtype": Packed(packed.data.view(np.int8), packed.tag),
        "packed as 'gemv/v1/.*expected 'gemv/v2/": Packed(packed.data, packed.tag.replace("v2", "v1")),
        "expected a tensor": Packed([1], packed.tag),
    }
    for message, weight in wrong.items():
        with pytest.raises(InputError, match=message):
            gemv.dispatcher(weight, gemv.inputs(k=288)["x"])
