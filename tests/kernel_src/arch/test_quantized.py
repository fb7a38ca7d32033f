import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.kernel_src.conversions import HALVES
from tests.kernel_src.harness import arch_of, run

INCLUDES = ["arch/quantized.h"]
TABLE = np.array([0x01, 0x11, 0x22, 0x33, 0x44, 0x55, 0x66, 0x7F, *[0] * 8])


def test_arithmetic_on_words(any_target):
    data = np.random.default_rng(0).integers(0, 2**32, (3, 128), np.uint32)
    data[:, 0] = 0x80808080
    a, b, c = data
    signed = data.view(np.int8).reshape(3, 128, 4).astype(int)
    size = arch_of(any_target).wave_size
    expected = {
        "dot4(a, b, c >> 8)": (signed[0] * signed[1]).sum(axis=1) + (c >> 8),
        "wave_sum(int(a) >> 8)": (a.view(np.int32) >> 8).reshape(-1, size).sum(axis=1).repeat(size),
        "word_between(a, b, t % 32)": (b.astype(np.uint64) << 32 | a) >> np.arange(128, dtype=np.uint64) % 32,
        "join_halves<0>(a, b)": a & 0xFFFF | b << 16,
        "join_halves<1>(a, b)": a >> 16 | b & 0xFFFF0000,
        "pick_bytes<0x1706>(a, b)": b >> 16 & 0xFF | a << 8 & 0xFF00 | b >> 8 & 0xFF0000 | a >> 8 << 24,
        "look_up(0x7f66554433221101, a)": sum(TABLE[a >> 4 * i & 15] << 8 * i for i in range(4)),
        "look_up_high(0x7f66554433221101, a)": sum(TABLE[a >> 4 * i & 15 ^ 8] << 8 * i for i in range(4)),
        "u32(byte_to_float(a, t % 4))": a >> np.arange(128) % 4 * 8 & 255,
        "select_bits(a, b, c)": a & c | b & ~c,
        "mask_and_flip(a, b, c)": a & b ^ c,
    }
    out = np.zeros((len(expected), 128), np.uint32)
    body = "const u32 a = p.data[t], b = p.data[128 + t], c = p.data[256 + t];\n"
    body += "\n".join(f"p.out[{128 * row} + t] = {text};" for row, text in enumerate(expected))
    run(any_target, body, includes=INCLUDES, data=data, out=out)
    for got, (text, values) in zip(out, expected.items(), strict=True):
        assert_array_equal(got, values.astype(np.uint32), err_msg=text)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_exact_differences_of_pairs(any_target, dtype):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 256))
    out = a.astype(dtype)
    body = "store(p.a + 2 * t, exact_difference2<T>(load<u32>(p.a + 2 * t), load<u32>(p.b + 2 * t)));"
    run(any_target, body, includes=INCLUDES, constants={"T": dtype}, a=out, b=b.astype(dtype))
    assert_array_equal(out.astype(int), a - b)


def test_every_byte_becomes_its_bfloat16(any_target):
    pairs = np.arange(256, dtype=np.uint16)
    body = "store(p.pairs + 2 * t, bytes_to_bf16(load<u32>(p.pairs + 2 * t)));"
    run(any_target, body, includes=INCLUDES, pairs=pairs)
    assert_array_equal((pairs.astype(np.uint32) << 16).view(np.float32), np.arange(256) - 128)
