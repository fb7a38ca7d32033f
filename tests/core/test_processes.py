"""Forks, processes that share a cache, and processes that are killed."""

import textwrap

import pytest

from tests.plugins import install, python

# Children are forked, which spares each the imports.
PRELUDE = """
import multiprocessing, os, signal, sys
import dispatcher
from dispatcher.core.compile.cache import cache_info
from dispatcher.core.plugins.targets import get_device
from tests.core import lab

target, fork = sys.argv[1], multiprocessing.get_context("fork")
dispatcher.register_plugin(lab)
add = dispatcher.setup_dispatcher(lab.AxpyConfig(), target)

def call():
    assert (add(lab.numbers(), scale=2.0) == 2 * lab.numbers()).all()

def exit_codes(*jobs):
    children = [fork.Process(target=job) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]

def use_an_empty_cache():
    if target.startswith("emu"):  # The emulator's own runtime is slow to build, and is no kernel.
        from dispatcher_emu.runtime import runtime
        runtime()
    os.environ["DISPATCHER_CACHE_DIR"] = os.path.abspath("cache")
"""


@pytest.fixture
def script(tmp_path):
    def script(target, text):
        done = python(tmp_path, "-c", PRELUDE + textwrap.dedent(text), target)
        assert done.returncode == 0, done.stderr

    return script


@pytest.mark.parametrize("where", ["emu:sm_80", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_child_makes_the_first_call_and_the_next_process_finds_its_kernel(script, where):
    script(
        where,
        """
        assert not {"cupy", "torch", "hip", "cuda.bindings.driver"} & sys.modules.keys()
        use_an_empty_cache()

        def call_with_no_compiler():
            type(get_device(target).compiler).compile = None
            call()

        assert exit_codes(call) == [0] and cache_info().entries == 1
        assert exit_codes(call_with_no_compiler) == [0]
        """,
    )


def test_eight_processes_one_empty_cache_one_kernel(script, tmp_path):
    script(
        "emu:sm_80",
        """
        use_an_empty_cache()
        start = fork.Barrier(8)
        assert exit_codes(*[lambda: (start.wait(), call())] * 8) == [0] * 8
        """,
    )
    assert [path.suffix for path in (tmp_path / "cache" / "kernels").iterdir()] == [".kernel"]


def test_after_a_process_is_killed_midway_or_an_entry_is_cut_the_next_call_works(script):
    script(
        "emu:sm_80",
        """
        import pathlib
        use_an_empty_cache()

        def killed_in(owner, step):
            def job():
                setattr(owner, step, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                call()
            return job

        compiler = type(get_device(target).compiler)
        assert exit_codes(killed_in(compiler, "compile"), killed_in(pathlib.Path, "replace")) == [-9, -9]
        assert cache_info().entries == 0 and exit_codes(call) == [0]
        (entry,) = pathlib.Path("cache/kernels").glob("*.kernel")
        os.truncate(entry, 1000)
        assert exit_codes(call) == [0] and cache_info().bytes > 1000
        """,
    )


SLOW_PLUGIN = """
import __main__, time
__main__.importing.set()
time.sleep(0.3)
from tests.core.lab import *
"""


def test_a_fork_while_another_thread_is_in_the_first_setup(tmp_path):
    code = """
        import os, signal, sys, threading
        import dispatcher

        importing = threading.Event()

        def work():
            import numpy
            return dispatcher.setup_dispatcher({"op": "axpy"}, "emu:sm_80")(numpy.ones((2, 3), "f4")).sum()

        def child():
            if not (pid := os.fork()):
                signal.alarm(60)
                os._exit(int(work()))
            return pid

        threading.Thread(target=work).start()
        importing.wait()
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child(), 0)[1]))
        """
    done = python(install(tmp_path, "axpy", SLOW_PLUGIN), "-c", textwrap.dedent(code))
    assert done.returncode == 6 and "Exception ignored" not in done.stderr, done.stderr


@pytest.mark.parametrize("where", ["remote", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_child_of_a_process_that_used_the_gpu_is_told_to_spawn(script, where):
    script(
        "emu:sm_80",
        f"""
        import pytest
        from dispatcher.core.plugins.registry import registry
        from tests.core.remote import RemoteBackend
        from tests.support import on_target

        registry().backends["remote"] = RemoteBackend()
        on_gpu, fresh = (dispatcher.setup_dispatcher(lab.AxpyConfig(), "{where}") for _ in range(2))
        host, there = lab.numbers(), on_target(lab.numbers(), "{where}")
        on_gpu(host), on_gpu(there), call()

        def job():
            for door in (on_gpu, on_gpu.run, on_gpu.prepare, on_gpu.pack, fresh):
                for x in (host, there):
                    with pytest.raises(dispatcher.UnsupportedError, match="'spawn'"):
                        door(x)
            call()

        assert exit_codes(job) == [0] and on_gpu.run(there).check.passed
        """,
    )
