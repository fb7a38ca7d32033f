"""A planted fault of each kind, under both compilers, whose instrumentation differs."""

import importlib.util
import pickle

import numpy as np
import pytest
from dispatcher_emu import Location, SanitizerError, sanitize

from dispatcher import InputError, UnsupportedError
from dispatcher.core.plugins.targets import get_device
from tests.core.lab import numbers
from tests.core.test_staleness import FromFiles
from tests.kernel_src.harness import FILE, run

PRELUDE = "float* s = reinterpret_cast<float*>(shared_memory()); using Wide = Vec<float, 4>;\n"
FILLED = "s[t] = t; sync_block();\n"
WAITED = "commit_copies(); wait_copies<0>();"


@pytest.fixture(autouse=True, params=["", "zig"], ids=["host", "zig"])
def compiler(request, monkeypatch):
    if request.param and not importlib.util.find_spec("ziglang"):
        pytest.skip("ziglang is not installed")
    if request.param:
        monkeypatch.setenv("DISPATCHER_EMU_CXX", request.param)


def sanitized(body, target="emu:sm_80"):
    buffers = {"x": np.ones(512, np.float32), "h": np.ones(128, np.float16)}
    with sanitize() as report:
        run(target, PRELUDE + body, grid=2, shared=2048, **buffers, zero=0)
    return report


def lines_marked(body, mark):
    return tuple(Location(FILE, n) for n, line in enumerate(body.split("\n"), 3) if mark in line)


# The body, with the faulty line and any other marked; the kind; the block; the thread; part of the message.
FAULTS = {
    "global write": (
        "p.x[block_x() * 400 + t] = 0; // fault",
        "out-of-bounds",
        1,
        112,
        "writes 4 bytes at offset 2048 of x, which has 2048",
    ),
    "global read": (
        "s[t] = load<float>(p.x + t - 1); // fault",
        "out-of-bounds",
        0,
        0,
        "reads 4 bytes at offset -4 of x",
    ),
    "struct argument": ("s[t] = to_float(p.h[t + 1]); // fault", "out-of-bounds", 0, 127, "offset 256 of h"),
    "struct result": ("p.h[t + 2] = from_float<f16>(1); // fault", "out-of-bounds", 0, 126, "writes 2 bytes"),
    "null": ("s[t] = *reinterpret_cast<float*>(u64(p.zero)); // fault", "out-of-bounds", 0, 0, "address 0x0"),
    "shared": ("s[t * 8] = 0; // fault", "out-of-bounds", 0, 64, "offset 2048 of shared memory"),
    "registers": (
        "float a[4] = {};\ns[t] = a[t / 20 * 5]; // fault",
        "out-of-bounds",
        0,
        20,
        "element 5 of an array",
    ),
    "vector": (
        "Wide w = {};\ns[t] = w[t / 20 * 5]; // fault",
        "out-of-bounds",
        0,
        20,
        "element 5 of an array",
    ),
    "copy's source": (
        "copy_async(s + t * 4, p.x + t * 4 + 4); // fault",
        "out-of-bounds",
        0,
        127,
        "reads 16 bytes",
    ),
    "wide load": (
        "s[t] = load<Wide>(p.x + t)[0]; // fault",
        "misaligned",
        0,
        1,
        "multiple of 16 bytes, but its address in x is 4 past",
    ),
    "wide store": ("store(s + t * 6, Wide{}); // fault", "misaligned", 0, 1, "in shared memory is 8 past"),
    "dereference": (
        "*reinterpret_cast<u64*>(s + t * 3) = 0; // fault",
        "misaligned",
        0,
        1,
        "multiple of 8 bytes",
    ),
    "copy's target": ("copy_async(s + t * 6, p.x); // fault", "misaligned", 0, 1, "multiple of 16"),
    "never written": (
        FILLED + "p.x[t] = s[t + 1]; // fault",
        "unwritten",
        0,
        127,
        "byte 512 of shared memory",
    ),
    "written by another block": (
        "if (!block_x()) s[t] = 1;\np.x[t] = s[t]; // fault",
        "unwritten",
        1,
        0,
        "byte 0",
    ),
    "read after write": (
        "s[t] = t; // other\np.x[t] = s[t % 64]; // fault",
        "race",
        0,
        64,
        "which thread 0 writes, with no block barrier",
    ),
    "write after read": (
        FILLED + "p.x[t] = s[t | 64]; // other\ns[t] = 0; // fault",
        "race",
        0,
        64,
        "which thread 0 reads",
    ),
    "write after many reads": (
        FILLED + "p.x[t] = s[0]; // other\nshuffle(t, 0);\nif (!t) s[0] = 1; // fault",
        "race",
        0,
        0,
        "which thread 31 reads",
    ),
    "write after write": ("s[t % 100] = t; // fault, other", "race", 0, 100, "which thread 0 writes"),
    "update": (
        FILLED + "float& sum = s[0];\nsum += 1; // fault, other",
        "race",
        0,
        1,
        "which thread 0 writes",
    ),
    "a shuffle is no barrier": (
        "s[t] = t; // other\nshuffle(t, 0);\np.x[t] = s[t ^ 1]; // fault",
        "race",
        0,
        0,
        "no wave or block barrier",
    ),
    "a wave barrier is too narrow": (
        "s[t] = t; // other\nsync_wave();\np.x[t] = s[t % 32]; // fault",
        "race",
        0,
        32,
        "no block barrier",
    ),
    "no wait": (
        "copy_async(s + t * 4, p.x); // other\n"
        "commit_copies(); wait_copies<1>(); sync_block();\np.x[t] = s[t * 4]; // fault",
        "race",
        0,
        0,
        "has not waited",
    ),
    "barrier before the wait": (
        "copy_async(s + t * 4, p.x); // other\nsync_block(); "
        + WAITED
        + "\np.x[t] = s[t % 32 * 4]; // fault",
        "race",
        0,
        32,
        "no block barrier",
    ),
    "copy over a read": (
        FILLED + "p.x[t] = s[t]; // other\nif (t == 99) copy_async(s, p.x); // fault",
        "race",
        0,
        99,
        "which thread 0 reads",
    ),
    "some lanes": (
        "if (t != 70) sync_block(); // fault",
        "divergence",
        0,
        64,
        "block barrier, but thread 70 has returned",
    ),
    "some waves": ("if (t < 96) sync_block(); // fault", "divergence", 0, 0, "thread 96 has returned"),
    "two barriers": (
        "if (t < 64) sync_block(); // fault\nelse sync_block(); // other",
        "divergence",
        0,
        0,
        "thread 64 is in a block barrier elsewhere",
    ),
    "two shuffles": (
        "if (t % 2) shuffle(t, 0); // other\nelse shuffle(t, 1); // fault",
        "divergence",
        0,
        0,
        "thread 1 is in a shuffle elsewhere",
    ),
}


@pytest.mark.parametrize(("body", "kind", "block", "thread", "message"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found_where_it_is(body, kind, block, thread, message):
    with pytest.raises(SanitizerError, match=message) as caught:
        sanitized(body)
    error = caught.value
    assert (error.kind, error.block, error.thread, error.lane) == (kind, (block, 0, 0), thread, thread % 32)
    assert error.stack == lines_marked(body, "fault")
    assert error.other_stack == lines_marked(body, "other")
    assert f"block ({block}, 0, 0), thread {thread} (lane {thread % 32} " in str(error)
    assert f"at {error.stack[0]}: " in str(error) and "// fault" in str(error)


CORRECT = {
    "one value from all": "s[0] = 1; sync_block(); p.x[t] = s[0];",
    "own updates": FILLED + "float& own = s[t]; own += 1; own *= 2; sync_block(); p.x[t] = s[t ^ 127];",
    "neighbouring bytes": "shared_memory()[t] = t; sync_block(); p.x[t] = s[t / 4];",
    "wave barriers": "for (int i = 3; i--;) { s[t] = i; sync_wave(); s[t + 128] = s[t ^ 31]; sync_wave(); }",
    "own copy": "copy_async(s + t * 4, p.x + t * 4); " + WAITED + "s[t * 4 + 1] = s[t * 4];",
    "empty copy": "copy_async(s + t * 4, nullptr, 0); " + WAITED,
    "constant table": "static const float kAll[] = {1, 2, 3}; const float* at = kAll; p.x[t] = at[t % 3];",
    "waves that return": "if (t >= 64) return; p.x[t] = shuffle(1.f, 0);",
}


@pytest.mark.parametrize("body", CORRECT.values(), ids=CORRECT)
def test_a_correct_kernel_is_clean(body):
    assert sanitized(body).launches == 1


def test_a_fault_in_a_function_names_its_callers_and_survives_pickling():
    body = (
        "const auto at = [&](int i) {\nreturn p.x[i]; // fault\n};\ns[t] = at(0);\ns[t] = at(t * 5); // fault"
    )
    with pytest.raises(SanitizerError, match="called from") as caught:
        sanitized(body, "emu:gfx942")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.stack, error.thread, error.lane) == (lines_marked(body, "fault"), 103, 39)


def test_a_block_that_sanitized_nothing_does_not_pass():
    with pytest.raises(UnsupportedError, match="nothing was sanitized"), sanitize():
        get_device("emu").synchronize(0)


def test_an_edited_kernel_is_sanitized_in_its_new_text(axpy, tmp_path):
    variant = FromFiles(tmp_path)
    add = axpy("emu:sm_80", variant)
    with sanitize():
        assert np.array_equal(add.run(numbers()).output, numbers())
        variant.double()
        assert np.array_equal(add.run(numbers(), check="off").output, 2 * numbers())


def test_the_switches(monkeypatch):
    def race():
        run("emu", "shared_memory()[0] = t;", shared=1)

    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "0")
    with pytest.raises(SanitizerError), sanitize():
        race()
    race()
    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "1")
    with pytest.raises(SanitizerError):
        race()
    monkeypatch.setenv("DISPATCHER_EMU_SANITIZE", "maybe")
    with pytest.raises(InputError, match="DISPATCHER_EMU_SANITIZE is 'maybe'; expected 0 or 1"):
        race()
