"""Every format, type and count of vectors, against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher.ops.gemv.tuning import DotTuning, MatrixTuning
from dispatcher.ops.gemv.variants import DotGemv, MatrixGemv
from tests.ops.gemv.helpers import KINDS, Gemv

TYPES = ["bf16", "fp16", "fp32"]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_on_each_architecture(any_target, kind):
    # Types and counts of vectors rotate, so that each meets each architecture.
    turn = KINDS.index(kind) + sum(any_target.encode())
    for packed in (False, True):
        gemv = Gemv(kind, any_target, TYPES[(turn + packed) % 3])
        gemv.run(gemv.inputs(m=(1, 2, 3, 8)[(turn + packed) % 4]), packed)


@pytest.mark.parametrize("data_type", TYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kernel(gpu_target, kind, data_type):
    gemv = Gemv(kind, gpu_target, data_type)
    for packed in (False, True):
        for m in (1, 2, 3, 11) if data_type == "bf16" else (1, 8):
            gemv.run(gemv.inputs(n=75, k=4864, m=m), packed)


@pytest.mark.parametrize("kind", KINDS)
def test_any_size(target, kind):
    gemv = Gemv(kind, target)

    @settings(max_examples=8)
    @given(st.integers(1, 70), st.integers(1, 5000), st.sampled_from([1, 1, 5, 8, 9, 17]), st.booleans())
    def check(n, k, m, packed):
        gemv.run(gemv.inputs(n=n, k=k + -k % gemv.block, m=m), packed)

    check()


@pytest.mark.parametrize("kind", ["q4_0", "dot"])
def test_each_count_of_vectors_gives_what_single_vectors_give(target, kind):
    gemv = Gemv(kind, target, "fp32")
    inputs = gemv.inputs(m=9)
    singles = np.stack([gemv.run(inputs | {"x": x}, True) for x in inputs["x"]])
    assert singles.shape == (9, 37)
    for m in range(1, 10):
        np.testing.assert_allclose(gemv.run(inputs | {"x": inputs["x"][:m]}, True), singles[:m], atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_eight_vectors_read_the_weights_once_and_nothing_is_expanded(kind):
    gemv = Gemv(kind, "emu:sm_80")
    for m, passes in ((8, 1), (9, 2 if kind == "int8" else 1)):
        inputs = gemv.inputs(n=64, k=768, m=m)
        packed = gemv.dispatcher.pack(inputs["weight"])
        assert packed.nbytes == inputs["weight"].nbytes
        assert gemv.dispatcher.explain(**inputs).scratch_bytes == 0
        explanation = gemv.dispatcher.explain(**inputs | {"weight": packed})
        assert (len(explanation.launches), explanation.notes["passes"]) == (1, passes)


@pytest.mark.parametrize("packed", [False, True])
def test_a_sweep_may_choose_other_tiles(target, packed):
    for kind, variant in [
        (
            "q4_k",
            MatrixGemv(MatrixTuning(2, tiles=2, depth=2, min_blocks=1, prefetch=3, apart=True, fence=True)),
        ),
        ("dot", DotGemv(DotTuning(threads=64, rows=3, depth=3, min_blocks=1, prefetch_bytes=0))),
    ]:
        gemv = Gemv(kind, target, variant=variant)
        for k in (256, 1792, 4352):
            gemv.run(gemv.inputs(n=71, k=k, m=2), packed)


@pytest.mark.parametrize("n", [6144, 8192, 11008, 14336])
def test_each_count_of_blocks_on_a_multiprocessor(gpu_target, n):
    gemv = Gemv("q4_0", gpu_target)
    gemv.run(gemv.inputs(n=n, k=4352), packed=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_sized_layer(gpu_target, kind):
    gemv = Gemv(kind, gpu_target)
    inputs = gemv.inputs(n=4096, k=11008)
    raw, packed = (gemv.run(inputs, packed, "sample").astype(np.float32) for packed in (False, True))
    np.testing.assert_allclose(raw, packed, rtol=2**-6, atol=1e-4)


@pytest.mark.parametrize("kind", ["q4_0", "dot"])
def test_a_launch_sees_what_the_one_before_it_wrote(gpu_target, kind):
    """Launches start early. Here each reads the last one's output, which lies where the next one writes."""
    torch = pytest.importorskip("torch")
    gemv = Gemv(kind, gpu_target)
    inputs = gemv.inputs(n=2048 if kind == "dot" else 4096, k=4096)
    weight = gemv.dispatcher.pack(inputs["weight"])
    operands = {"weight_scale": 1e-3} if kind == "dot" else {}
    start = torch.randn(len(inputs["weight"]), device="cuda").bfloat16()

    def chain(after_each):
        a, b = start.clone(), torch.empty_like(start)
        for _ in range(12):
            gemv.dispatcher(weight, a.view(torch.int8) if kind == "dot" else a, out=b, **operands)
            after_each()
            a, b = b, a
        return a

    stepwise = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    graph.replay()
    assert stepwise.abs().max() > 0
    assert torch.equal(replayed, stepwise)


@pytest.mark.parametrize(
    ("arch", "data_type", "products"),
    [
        ("sm_80", "fp16", "mma in float16"),
        ("gfx942", "fp32", "mfma in bfloat16, 3 terms for each float32 value"),
        ("gfx90a", "fp16", "mfma in bfloat16, 2 terms for each float16 value"),
    ],
)
def test_explain_says_how_x_is_multiplied(arch, data_type, products):
    gemv = Gemv("q4_0", f"emu:{arch}", data_type)
    assert gemv.dispatcher.explain(**gemv.inputs()).notes["products"] == products
