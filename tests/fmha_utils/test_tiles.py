"""Composable Kernel's tile fields steer our tiles."""

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig as NativeConfig
from dispatcher.fmha_utils import FmhaKernelConfig, FmhaProblem, setup_fmha_dispatcher
from dispatcher.fmha_utils.runner import FmhaRunner
from dispatcher.fmha_utils.tiles import near_tile
from dispatcher.ops.fmha.variants.candidates import PORTABLE_CANDIDATES as FORWARD
from dispatcher.ops.fmha_bwd.variants.candidates import PORTABLE_CANDIDATES as BACKWARD
from dispatcher.plugin import get_architecture


def ran(arch, hdim, rows, keys, backward=False):
    config = FmhaKernelConfig(hdim_q=hdim, hdim_v=hdim, gfx_arch=arch, tile_m0=rows, tile_n0=keys, lse=True)
    runner = FmhaRunner(config, f"emu:{arch}", 0, "")
    # With fewer blocks of queries than units, the tile would be that for decoding.
    heads = 1 if backward else get_architecture(arch).units // 2 + 1
    problem = FmhaProblem(1, heads, heads, 67, 19 if heads > 1 else 150, hdim, hdim)
    shapes = problem.q_shape(), problem.k_shape(), problem.v_shape()
    q, k, v = (np.random.default_rng(seed).standard_normal(shape) for seed, shape in enumerate(shapes))
    result = runner.run(q, k, v, problem)
    if backward:
        result = runner.run_bwd(q, k, v, result.output, result.lse, q, problem)
    assert result.success, result.error
    return result.tile


def test_a_sweep_runs_the_nearest_tiles():
    assert [ran("gfx1100", 64, *tile) for tile in ((128, 128), (48, 24))] == [(128, 64), (64, 32)]


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "sm_80", "sm_75"])
@pytest.mark.parametrize("hdim", [64, 128, 256])
def test_each_candidate_is_reached_and_right(arch, hdim):
    for table, key in ((FORWARD, {"case": "prefill"}), (BACKWARD, {})):
        for tile in table.choices(get_architecture(arch), hdim=hdim, **key):
            wanted = tile.rows, tile.keys
            too_large = (arch, hdim, wanted) == ("sm_80", 256, (128, 96))
            assert ran(arch, hdim, *wanted, table is BACKWARD) == ((128, 64) if too_large else wanted)


@pytest.mark.parametrize("name", ["sm_75", "gfx1030"])
def test_older_gpus_have_a_choice_of_tiles_with_one_stage(name):
    """At this head size two stages would fit in shared memory, but they need asynchronous copies."""
    arch, config = get_architecture(name), NativeConfig(hdim_q=96, target=f"emu:{name}")
    kernels = [each for tile in ((128, 32), (64, 64)) for each in near_tile(config, tile).kernels(arch)]
    taken = [kernel.constants for kernel in kernels if kernel.entry == "attention"]
    assert {each["kStages"] for each in taken} == {1}
    assert {(128, 32), (64, 64)} <= {(each["kBlockM"], each["kBlockN"]) for each in taken}


def test_a_tile_that_is_no_size_fails_at_set_up():
    assert "tile_m0" in setup_fmha_dispatcher(FmhaKernelConfig(tile_m0=0)).error
