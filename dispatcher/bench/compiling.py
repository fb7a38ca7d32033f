"""Compiles ahead of the timing, in processes that need no device."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace

from dispatcher.core.compile.cache import cache_key, cached
from dispatcher.core.plugins.targets import get_device, parse_target
from dispatcher.plugin import Architecture, Kernel, KernelDevice, Resources, Source, compile_cached


def kernel_device(target: str) -> KernelDevice:
    device = get_device(target)
    assert isinstance(device, KernelDevice)
    return device


def compile_seconds(target: str, kernels: Iterable[Kernel]) -> float:
    """What a first call spends on these kernels when the cache is empty."""
    device = kernel_device(target)
    start = time.perf_counter()
    for kernel in kernels:
        device.compiler.compile(kernel.source(device.arch))
    return time.perf_counter() - start


def precompile(target: str, arch: Architecture, source: Source, inspect: bool) -> Resources | None:
    """Puts the binary in the cache. With `inspect`, the same compile gives the compiler's account."""
    compiler = parse_target(target)[0].compiler(arch)
    if compiler is None:
        return None
    if not inspect:
        compile_cached(compiler, source)
        return None
    binary, resources = compiler.inspect(source)
    cached(cache_key(compiler, source), lambda: binary)
    return replace(resources, assembly="")
