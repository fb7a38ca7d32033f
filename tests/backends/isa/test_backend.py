import importlib.metadata
import signal

import numpy as np
import pytest
from dispatcher_hip import compiler_for
from dispatcher_isa import Executable, count_instructions
from dispatcher_isa.backend import IsaBackend

from dispatcher import InputError, LaunchError, UnsupportedError
from dispatcher.core.plugins.gpus import find_gpus
from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import Source, compile_cached
from tests.backends.hip.toolchains import FIVE
from tests.kernel_src.harness import run

# No header of ours: static LDS, three-dimensional blocks, and the sizes that the runtime supplies.
STRANGER = """
extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 128))) void where(char add, int* out) {
  __attribute__((shared)) int ids[128];
  const int width = @workgroup_size_x(), height = @workgroup_size_y();
  const int count = width * height * @workgroup_size_z();
  const int x = @workitem_id_x(), y = @workitem_id_y(), z = @workitem_id_z();
  const int thread = (z * height + y) * width + x;
  ids[thread] = 100 * z + 10 * y + x;
  @fence(__ATOMIC_RELEASE, "workgroup");
  @s_barrier();
  @fence(__ATOMIC_ACQUIRE, "workgroup");
  const int block = @workgroup_id_z() * (@grid_size_y() / height) + @workgroup_id_y();
  out[block * count + thread] = ids[count - 1 - thread] + 1000 * block + add;
}""".replace("@", "__builtin_amdgcn_")


def stranger(target):
    return Executable(compile_cached(get_device(target).compiler, Source("where", STRANGER, {})), "where")


@pytest.mark.parametrize("name", FIVE)
def test_a_code_object_runs_from_its_bytes_alone(isa, name):
    out = np.zeros((6, 3 * 5 * 7), np.int32)
    params = np.array([4, out.ctypes.data], np.uint64).tobytes()
    stranger(isa(name)).run((1, 2, 3), (7, 5, 3), 0, params, {"out": np.lib.array_utils.byte_bounds(out)})
    z, y, x = np.indices((3, 5, 7)).reshape(3, -1)[:, ::-1]
    np.testing.assert_array_equal(out, 100 * z + 10 * y + x + 1000 * np.arange(6)[:, None] + 4)


@pytest.mark.parametrize(
    ("grid", "block", "shared", "params", "message"),
    [
        ((1, 1, 1), (129, 1, 1), 0, 16, "the block's size is 129; gfx942 takes 1 to 128"),
        ((1, 0, 1), (1, 1, 1), 0, 16, "grid y is 0"),
        ((1, 1, 1), (1, 1, 1), 2**16, 16, "the size of LDS is 66048"),
        ((1, 1, 1), (1, 1, 1), 0, 12, "takes 16 bytes of arguments or more; got 12"),
    ],
)
def test_a_launch_that_a_card_would_refuse_is_refused(isa, grid, block, shared, params, message):
    with pytest.raises(LaunchError, match=message):
        stranger(isa("gfx942")).run(grid, block, shared, bytes(params), {})


def test_the_compiler_is_the_one_that_hip_would_choose():
    for name in FIVE:
        device = IsaBackend().device(name)
        assert device.compiler.identity == compiler_for(device.arch).identity


def test_it_is_no_gpu_and_so_never_a_default():
    assert not [device for device in find_gpus().devices if device.target.startswith("isa")]


def test_an_nvidia_architecture_is_refused():
    with pytest.raises(InputError, match=r"'isa:sm_80'.*no AMD architecture"):
        get_device("isa:sm_80")


def test_without_the_disassembler_it_says_what_to_install(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", missing)
    status = IsaBackend().status()
    assert not status.devices and "pip install '.[isa]'" in status.fix
    assert "rocm-llvm-python" in status.problem


@pytest.mark.parametrize(
    ("assembly", "unknown"),
    [
        ("v_lerp_u8 v0, v0, v0, v0", "the instruction v_lerp_u8"),
        ("ds_append v0", "the instruction ds_append"),
        ("v_mul_f32 v0, v0, v0 mul:2", "the modifier mul:2"),
        ("v_mul_u32_u24 v0, v0, v0 clamp", "the modifier clamp"),
        ("v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[4:5], 0 blgp:1", "the modifier blgp:1"),
        ("s_mov_b32 s0, src_execz", "the operand src_execz"),
        (".long 0xffffffff", r"the instruction \.long"),
    ],
)
def test_what_has_no_meaning_here_is_named(isa, assembly, unknown):
    with pytest.raises(UnsupportedError, match=f"kernel probe for gfx942: .*does not know {unknown}, in `"):
        run(isa("gfx942"), f'asm volatile("{assembly}");', n=0)


def test_a_trap_is_a_fault(isa):
    with pytest.raises(LaunchError, match=r"wave 1, .*`s_trap 2`.*it traps"):
        run(isa("gfx942"), "if (t == p.n) __builtin_trap();", n=70)


def test_instructions_are_counted_by_class_once_for_each_wave(isa):
    body = """
      for (int i = 0; i < p.n; ++i) {
        asm volatile("v_pk_add_f16 v9, v9, v9\\n v_mov_b32 v9, 0\\n"
                     "v_mfma_f32_16x16x16_f16 v[10:13], v[8:9], v[8:9], 0\\n"
                     "ds_swizzle_b32 v8, v9\\n s_waitcnt 0\\n s_barrier"
                     ::: "v8", "v9", "v10", "v11", "v12", "v13");
      }"""
    target = isa("gfx942")
    with count_instructions() as both:
        with count_instructions() as few:
            run(target, body, grid=3, n=8)
        with count_instructions() as many:
            run(target, body, grid=3, n=24)
    more, repeats = many - few, 3 * 2 * 16
    assert [more[name] / repeats for name in ("vector", "matrix", "lds", "wait", "barrier")] == [
        2,
        1,
        1,
        1,
        1,
    ]
    assert (few["scalar_memory"], few["vector_memory"]) == (6, 0)
    assert both == few + many


def test_an_endless_kernel_can_be_interrupted(isa):
    target, body = isa("gfx942"), 'while (p.n) asm volatile("s_nop 0");'
    run(target, body, n=0)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            run(target, body, n=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
