import json
from pathlib import Path

import pytest

from dispatcher import setup_dispatcher
from dispatcher.hardware.occupancy import occupancy
from dispatcher.plugin import get_architecture


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "rope.toml"
    path.write_text('op = "rope"\ndata_type = "bf16"\nhdim = 64\n')
    return path


def test_both_vendors_get_source_binary_and_assembly(cli, config, tmp_path):
    result = cli("compile", config, "--arch", "gfx942", "sm_80", "--out", tmp_path / "new" / "out", "--json")
    assert result.exit_code == 0, result.output
    kernels = json.loads(result.stdout)["kernels"]
    for arch, end in {"gfx942": "s_endpgm", "sm_80": "ret;"}.items():
        built = [kernel for kernel in kernels if kernel["arch"] == arch]
        assert len({kernel["name"] for kernel in built}) == len(setup_dispatcher(config).kernels(arch))
        for kernel in built:
            source, binary, assembly = map(Path, kernel["files"].values())
            assert "struct Params" in source.read_text() and (source.parent / "arch" / "arch.h").is_file()
            assert binary.read_bytes().startswith(b"\x7fELF") and end in assembly.read_text()
            assert kernel["registers"] > 0 and kernel["occupancy"]["waves_per_simd"] >= 1


def test_the_table(cli, config):
    result = cli("compile", config, "--arch", "GFX1100,gfx1100")
    assert result.exit_code == 0 and result.stdout.count("gfx1100, by ") == 1
    assert all(word in result.stdout for word in ("registers", "spills", "shared", " of 16"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "gfx942", "--arch", "gfx943"], "unknown architecture 'gfx943'"),
        (["--arch", "gfx942", "--variant", "nothing"], "no variant 'nothing'"),
        (["--arch", "gfx942", "--size", "nothing=1"], "nothing"),
        ([], "--arch"),
    ],
)
def test_a_mistake_writes_nothing(cli, config, tmp_path, arguments, message):
    result = cli("compile", config, *arguments, "--out", tmp_path / "out")
    assert result.exit_code == 2 and message in result.stderr and not (tmp_path / "out").exists()


def test_out_must_be_a_folder(cli, config):
    result = cli("compile", config, "--arch", "gfx942", "--out", config)
    assert result.exit_code == 2 and "expected a folder" in result.stderr


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "blocks", "limit"),
    [
        ("sm_80", 256, 32, 0, 8, "waves"),
        ("sm_80", 256, 33, 0, 6, "registers"),
        ("sm_90", 128, 128, 113 * 1024, 2, "shared memory"),
        ("sm_90", 128, 128, 113 * 1024 + 1, 1, "shared memory"),
        ("gfx942", 256, 257, 0, 1, "registers"),
        ("gfx942", 256, 64, 32 * 1024, 2, "shared memory"),
        ("gfx1100", 128, 64, 64 * 1024 + 1, 0, "shared memory"),
    ],
)
def test_occupancy(arch, threads, registers, shared, blocks, limit):
    found = occupancy(get_architecture(arch), threads, registers, shared)
    assert (found.blocks_per_unit, found.limited_by) == (blocks, limit)
