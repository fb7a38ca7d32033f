"""Address spaces, widths and atomics, and what lies outside the memory that a kernel was given."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dispatcher import LaunchError
from tests.backends.hip.toolchains import FIVE
from tests.kernel_src.harness import run

TRANSFERS = """
  using Three = struct { u32 words[3]; };
  char* shared = shared_memory();
  for (int i = t; i < 1024; i += kThreads) reinterpret_cast<u32*>(shared)[i] = p.words[i];
  sync_block();
  const char* global = reinterpret_cast<const char*>(p.words);
  u32* out = p.out + t * 32;
  const auto take = [&](const char* from) {
    *out++ = load<i8>(from + t), *out++ = load<u8>(from + t + 1);
    *out++ = load<i16>(from + 2 * t), *out++ = load<u16>(from + 2 * t + 6) | load<u16>(from + 4 * t) << 16;
    *out++ = load<u32>(from + 4 * t) ^ load<u32>(from + 4 * t + 1024);
    *out++ = (load<u64>(from + 8 * t) - load<u64>(from + 8 * t + 24)) >> 20;
    store(out, load<Three>(from + 16 * t)), out += 3;
  };
  take(shared), take(global), take(t % 3 ? shared + 16 : global);
  const int block = block_x() + p.zero;
  *out++ = load<i8>(global + block + 1) + load<u16>(global + 2 * block + 6);
  store<u16>(out, out[-1] >> 16), store<u8>(reinterpret_cast<u8*>(out) + 3, out[-2] >> 16);"""

ATOMICS = """
  const auto update = [&](u32* words, u64* wide, float* real) {
    const u32 x = p.values[t];
    __atomic_fetch_add(words, x, 0), __atomic_fetch_sub(words + 1, x, 0), __atomic_fetch_xor(words + 2, x, 0);
    __atomic_fetch_or(words + 3, x & 0x0f0f, 0), __atomic_fetch_and(words + 4, x | 0xf0f0, 0);
    __atomic_fetch_max(words + 5, x, 0), __atomic_fetch_min(reinterpret_cast<i32*>(words + 6), i32(x), 0);
    __atomic_fetch_add(words + 7, __atomic_fetch_add(words + 8 + t % 2, 1, 0), 0);
    __atomic_fetch_add(words + 10, __atomic_exchange_n(words + 11, 5, 0), 0);
    for (u32 old = 0; !__atomic_compare_exchange_n(words + 12, &old, old * (x | 1), true, 0, 0);) {}
    __atomic_fetch_add(wide, u64(x) << 8, 0), __atomic_fetch_add(real, float(x % 64), 0);
  };
  u32* shared = reinterpret_cast<u32*>(shared_memory());
  if (t < 20) shared[t] = p.words[t];
  sync_block();
  update(shared, reinterpret_cast<u64*>(shared + 14), reinterpret_cast<float*>(shared + 16));
  update(p.words, reinterpret_cast<u64*>(p.words + 14), reinterpret_cast<float*>(p.words + 16));
  sync_block();
  if (t < 20) p.words[20 + t] = shared[t];"""


@pytest.mark.parametrize("name", FIVE)
def test_every_width_and_space_gives_what_the_host_gives(isa, name):
    words = np.random.default_rng(0).integers(0, 2**32, 1024, np.uint32)
    got, wanted = np.zeros((2, 128 * 32), np.uint32)
    for target, out in ((isa(name), got), ("emu:gfx942", wanted)):
        run(target, TRANSFERS, shared=4096, words=words, out=out, zero=0)
    assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", FIVE)
def test_atomics(isa, name):
    x = np.random.default_rng(0).integers(0, 2**32, 128, np.uint32)
    words = np.zeros(40, np.uint32)
    words[[4, 12]] = 2**32 - 1, 1
    run(isa(name), ATOMICS, shared=80, values=x, words=words)
    total = int(x.sum(dtype=np.uint64))
    expected = [
        *(
            total,
            -total,
            np.bitwise_xor.reduce(x),
            np.bitwise_or.reduce(x & 0x0F0F),
            np.bitwise_and.reduce(x | 0xF0F0),
        ),
        *(x.max(), x.view(np.int32).min(), 63 * 64, 64, 64, 127 * 5, 5, (x | 1).prod(dtype=np.uint32), 0),
        *(total << 8, total >> 24, np.float32((x % 64).sum()).view(np.uint32), 0, 0, 0),
    ]
    assert words.tolist() == [int(word) % 2**32 for word in expected] * 2


@pytest.mark.parametrize(
    ("name", "format"), [("gfx942", 0x20000), ("gfx1100", 0x31004000), ("gfx1201", 0x31004000)]
)
def test_outside_a_buffer_resource_loads_give_zero_and_stores_do_nothing(isa, name, format):
    body = f"""
      const auto words = __builtin_amdgcn_make_buffer_rsrc(p.words, 0, 40, {format});
      p.out[t] = __builtin_amdgcn_raw_buffer_load_b32(words, 4 * t + 4, 0, 0);
      __builtin_amdgcn_raw_buffer_store_b32(77, words, 4 * t, 0, 0);"""
    words, out = np.arange(32, dtype=np.uint32), np.ones(32, np.uint32)
    run(isa(name), body, threads=32, words=words, out=out)
    assert out.tolist() == [*range(1, 10), *[0] * 23]
    assert words.tolist() == [*[77] * 10, *range(10, 32)]


@pytest.mark.parametrize(("name", "place"), [("gfx90a", "wave 1, lane 36"), ("gfx1201", "wave 3, lane 4")])
@pytest.mark.parametrize(
    ("body", "report"),
    [
        (
            "p.words[t + p.n] = 1;",
            r"`global_store.*outside the buffers: it is byte 512 of words, which has 512",
        ),
        ("p.words[0] = p.words[t + p.n];", r"`global_load.*byte 512 of words"),
        ("store(shared_memory() + 4 * (t + p.n), t);", r"`ds_.*LDS address 512 is outside the 512 bytes"),
        (
            "volatile u32 own[99]; own[t == 100 ? 9 * p.n : 0] = 1;",
            r"`\w+_store.*scratch address \d+ is outside",
        ),
    ],
    ids=["store", "load", "lds", "scratch"],
)
def test_an_access_outside_is_a_fault(isa, name, place, body, report):
    with pytest.raises(LaunchError, match=rf"kernel probe for {name}, block \(0, 0, 0\), {place}, {report}"):
        run(isa(name), body, shared=512, words=np.zeros(128, np.uint32), n=28)


def test_a_scalar_load_outside_is_a_fault(isa):
    with pytest.raises(LaunchError, match=r"`s_load_dword .*byte -4 of words"):
        run(
            isa("gfx942"),
            "p.out[t] = p.words[p.n];",
            words=np.zeros(8, np.uint32),
            out=np.zeros(128, np.uint32),
            n=-1,
        )


@pytest.mark.parametrize("name", ["gfx942", "gfx1100"])
def test_what_was_never_written_is_nan(isa, name):
    body = """
      u32 vector, scalar;
      asm volatile("v_mov_b32 %0, v99" : "=v"(vector) :: "v99");
      asm volatile("s_mov_b32 %0, s77" : "=s"(scalar) :: "s77");
      volatile u32 own[99];
      u32* out = p.out + block_x() * 4;
      out[0] = vector, out[1] = scalar, out[2] = own[p.n], out[3] = load<u32>(shared_memory());
      // Nothing of this reaches the next block.
      asm volatile("v_mov_b32 v99, 0\\n s_mov_b32 s77, 0" ::: "v99", "s77");
      own[p.n] = 0, store(shared_memory(), 0);"""
    out = np.zeros(8, np.uint32)
    run(isa(name), body, threads=1, grid=2, shared=4, out=out, n=5)
    assert np.isnan(out.view(np.float32)).all()
    assert np.isnan(out.view(np.float16)).all()
