"""Runs a few lines of C++ as a kernel, on any target."""

import numpy as np

from dispatcher.core.compile.program import launch_once
from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import Kernel, Launch, Plan, TensorSpec, cpp_type

FILE = "probe.cpp"


def arch_of(target):
    return get_device(target).arch


def adds_exactly(target):
    """Whether the matrix unit gets a sum right that float32 holds. RDNA3's is off in the last bits."""
    arch = arch_of(target)
    return (arch.family, arch.generation) != ("rdna", 3)


def assert_whole_numbers(target, products, expected):
    np.testing.assert_allclose(products, expected, rtol=0, atol=0 if adds_exactly(target) else 2**-8)


def probe_source(body, includes=()):
    """Line n of `body` is line n + 1 of the file, where there are no includes."""
    top = "".join(f'#include "{name}"\n' for name in includes)
    return f"{top}KD_KERNEL(probe) {{ using namespace kd; const int t = thread_id();\n{body}\n}}\n"


def mark_of(body, stack, includes=()):
    """The comment on the line of `body` that a sanitizer's stack starts at."""
    return probe_source(body, includes).split("\n")[stack[0].line - 1].partition("// ")[2] if stack else None


def run(
    target,
    body,
    *,
    threads=128,
    grid=1,
    shared=0,
    cluster=1,
    constants=None,
    includes=(),
    top="",
    **arguments,
):
    """Runs `body`, in which `t` is the thread's index, and updates the arrays among the arguments in place.

    An array becomes a pointer in `p`, an int an `i32`, and a pair of a type's name and a value that type.
    `top` is text to put before the kernel.
    """
    device = get_device(target)
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    params, values, buffers, memory = {}, {}, {}, {}
    for name, value in arguments.items():
        if name in arrays:
            spec = TensorSpec.dense(name, value.shape, value.dtype)
            params[name], values[name] = f"{cpp_type(value.dtype)}*", spec
            memory[name] = device.allocate(value.nbytes, 0)
            buffers[name] = (memory[name].ptr, spec)
            device.upload(memory[name].ptr, _bytes_of(value), 0)
        else:
            params[name], values[name] = value if isinstance(value, tuple) else ("i32", value)
    headers = {FILE: top + probe_source(body, includes)}
    kernel = Kernel(FILE, "probe", threads, params, constants or {}, shared, cluster=cluster, headers=headers)
    blocks = (grid, 1, 1) if isinstance(grid, int) else grid
    launch_once(Plan((Launch(kernel, blocks, values),)), device, buffers, 0)
    device.synchronize(0)
    for name, array in arrays.items():
        device.download(_bytes_of(array), memory[name].ptr, 0)


def _bytes_of(array):
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)
