"""Races in global memory, and the ways to share it that are none. One kernel holds many cases."""

import numpy as np
import pytest
from dispatcher_emu import SanitizerError, sanitize

from tests.authoring.helpers import probe
from tests.backends.emu.test_sanitizer import compiler  # noqa: F401  (a fixture for every test)
from tests.kernel_src.harness import mark_of, run

BODY = """
  const auto is = [&](int number) { return p.number == number; };
  const auto add = [](int* to, int step) {
    const int old = emu::atomic_load(to, 4); // first
    emu::atomic_store(to, 4, old + step);
    return old;
  };
  const int block = block_y() * 2 + block_x();
  int *x = p.x, *is_last = reinterpret_cast<int*>(shared_memory());
  if (is(NO_ATOMIC) || (is(ONE_FOR_EACH_BLOCK) && t == 5)) x[3] += 1; // sum
  if (is(ONE_VALUE) || (is(TWO_VALUES) && t == 5)) x[0] = is(ONE_VALUE) ? 1 : block / 3; // flag
  if (is(IN_PLACE) && t == 0) {
    const int next = x[block + 1]; // next
    x[block] = next + 1; // own
  }
  if (is(BYTES) || is(WIDE_OVER_BYTES)) {
    if (block == 0) reinterpret_cast<char*>(x + 4090)[t] = 1; // byte
    if (block == 2 && t == 0) x[0] = x[is(BYTES) ? 4106 : 4105]; // word
  }
  if (is(BYTE_IN_WIDE)) {
    if (block == 0 && t == 0) store(x + 8, Vec<int, 4>{}); // wide
    if (block == 1 && t == 0) x[0] = reinterpret_cast<char*>(x)[45]; // narrow
  }
  if (is(BLOCK_BARRIER) || is(WAVE_BARRIER)) {
    x[64 * block + t] = t; // put
    if (is(BLOCK_BARRIER)) sync_block(); else sync_wave();
    x[1024 + 64 * block + t] = x[64 * block + t % 32]; // get
  }
  if (is(ATOMICS) || is(CLEARED_ALONGSIDE)) {
    if (is(CLEARED_ALONGSIDE) && block == 0 && t == 0) x[0] = 0; // clear
    if (is(CLEARED_ALONGSIDE)) sync_block();
    if (add(x, 1) == 255) x[0] = 7;
  }
  if (is(LOCK) && t % 32 == 0) {
    add(x, 1);
    emu::fence(true);
    x[1] += 1;
    emu::fence(true);
    add(x, -1);
  }
  if (p.number < LAST_BLOCK_SUMS) return;
  if (is(FENCE_FIRST) && t == 0) emu::fence(true);
  x[64 * block + t + 2] = 1; // part
  if (is(ALL_FENCE)) emu::fence(true);
  if (!is(NO_BARRIER)) sync_block();
  if (t == 0) {
    if (is(LAST_BLOCK_SUMS) || is(NO_BARRIER) || is(NOT_COUNTED)) emu::fence(true);
    if (is(BLOCK_FENCE)) emu::fence(false);
    *is_last = is(NOT_COUNTED) ? block == 3 : add(x, 1) == 3;
    if (is(FENCE_LAST)) emu::fence(true);
  }
  sync_block();
  for (int i = t; *is_last && i < 256; i += 64) add(x + 1, x[i + 2]); // parts"""

# For a race, the marks of the two lines and part of the message. Else the first elements afterwards.
CASES = {
    "NO_ATOMIC": (
        "sum",
        "sum",
        r"thread 1 .* reads byte 12 of x, which thread 0 writes, with no wave or block",
    ),
    "ONE_FOR_EACH_BLOCK": ("sum", "sum", r"block \(1, 0, 0\), .* thread 5 of block \(0, 0, 0\) writes"),
    "ONE_VALUE": [1],
    "TWO_VALUES": ("flag", "flag", r"block \(1, 1, 0\), .* thread 5 of block \(0, 1, 0\) writes"),
    "IN_PLACE": ("own", "next", r"writes byte 4 of x, which thread 0 of block \(0, 0, 0\) reads"),
    "BYTES": [0],
    "WIDE_OVER_BYTES": ("word", "byte", "byte 16420 of x, which thread 60 of block"),
    "BYTE_IN_WIDE": ("narrow", "wide", "reads byte 45 of x"),
    "BLOCK_BARRIER": [0, 1],
    "WAVE_BARRIER": ("get", "put", "thread 32 .* with no block barrier"),
    "ATOMICS": [7],
    "CLEARED_ALONGSIDE": ("first", "clear", r"block \(1, 0, 0\), .* atomically updates byte 0 of x"),
    "LOCK": [0, 8],
    "LAST_BLOCK_SUMS": [4, 256],
    "ALL_FENCE": [4, 256],
    **dict.fromkeys(
        ["NO_FENCE", "FENCE_FIRST", "FENCE_LAST", "BLOCK_FENCE", "NO_BARRIER", "NOT_COUNTED"],
        ("parts", "part", "is an atomic or a fence missing"),
    ),
}
NUMBERS = {name: number for number, name in enumerate(CASES)}


def launch(case):
    x = np.zeros(8192, np.int32)
    with sanitize():
        run(
            "emu:sm_80",
            BODY,
            threads=64,
            grid=(2, 2, 1),
            shared=4,
            constants=NUMBERS,
            x=x,
            number=NUMBERS[case],
        )
    return x


@pytest.mark.parametrize("case", [name for name in CASES if isinstance(CASES[name], tuple)])
def test_a_race_is_reported_with_both_lines(case):
    at, other, message = CASES[case]
    with pytest.raises(SanitizerError, match=message) as caught:
        launch(case)
    error = caught.value
    assert (error.kind, mark_of(BODY, error.stack), mark_of(BODY, error.other_stack)) == ("race", at, other)


@pytest.mark.parametrize("case", [name for name in CASES if isinstance(CASES[name], list)])
def test_sharing_that_is_no_race(case):
    assert launch(case)[: len(CASES[case])].tolist() == CASES[case]


# `x[0]` chooses the case.
CUDA = """
static __device__ volatile int unused = 1 << 2, count, done;
__device__ float total, sum, ones[] = {1, 1}, *first_one = ones;
__device__ float* sums = &sum;
template <class T> __device__ T zero = 0;

__global__ void probe(const float* x, float* out, int n) {
  const int number = x[0], i = blockIdx.x * blockDim.x + threadIdx.x;
  int* bits = (int*)out;
  if (number == 0) count += 1;
  if (number == 1) atomicExch(out, *out + 1);
  if (number == 2 && count >= 0) atomicAdd((int*)&count, 1);
  if (number >= 3 && number <= 5) atomicAdd(number == 5 ? sums : &total, *first_one + zero<float>);
  if (number == 4 || number == 5) __threadfence();
  __syncthreads();
  if ((number == 3 || number == 4) && i == n - 1) *out = total;
  if (number == 5 && threadIdx.x == 0 && atomicAdd((int*)&done, 1) == 1) *out = sum, sum = done = 0;
  if (number == 6 && i + 1 > *out) atomicMax(bits, __float_as_int(i + 1));
  if (number == 7) {
    int seen = *bits, assumed;
    do seen = atomicCAS(bits, assumed = seen, __float_as_int(__int_as_float(seen) + 1));
    while (seen != assumed);
  }
}"""


def run_cuda(number):
    summing = probe(CUDA, "emu:sm_80", "(n)->()", lambda x: x.size, threads=64, grid=2, zero_outputs=True)
    return summing.run(np.full(128, number, np.float32))


@pytest.mark.parametrize(
    ("number", "line"),
    [(0, 10), (1, 11), (2, 12), (3, 16), (4, 16)],
    ids=["device variable", "exchange", "read, then add", "sum read early", "only a fence"],
)
def test_a_race_in_cuda_source(number, line):
    with pytest.raises(SanitizerError) as caught:
        run_cuda(number)
    assert (caught.value.kind, str(caught.value.stack[0])) == ("race", f"probe.cu:{line}")


@pytest.mark.parametrize("number", [5, 6, 7], ids=["last block", "test, then maximum", "compare and swap"])
def test_cuda_idioms_that_are_no_race(number):
    assert run_cuda(number).output == 128
