import numpy as np
import pytest
from dispatcher_emu import Location, sanitize

from tests.kernel_src.harness import FILE, arch_of, run

BODY = """using Word = Vec<u8, kWidth>;
  for (int i = t * 16; i < 32768; i += kThreads * 16) store(shared_memory() + i, Vec<u32, 4>{});
  sync_block();
  Word word = {};
  for (int i = 0; i < 3; ++i) if (p.at[t] >= 0) word = load<Word>(shared_memory() + p.at[t]);
  sync_block();
  if (p.at[t] >= 0) store(shared_memory() + p.at[t], word);"""


def measure(arch, width, offset_of):
    """The read and the write of one wave whose lanes use these offsets. A negative one sits out."""
    target = f"emu:{arch}"
    at = np.array([offset_of(lane) for lane in range(arch_of(target).wave_size)], np.int32)
    with sanitize() as report:
        run(target, BODY, threads=len(at), shared=32768, constants={"kWidth": width}, at=at)
    by_line = {access.stack: access for access in report.shared_accesses}
    assert by_line[Location(FILE, 3),].conflicts == 0
    return by_line[Location(FILE, 6),], by_line[Location(FILE, 8),], report


@pytest.mark.parametrize(
    ("arch", "width", "stride", "cycles", "ways"),
    [
        ("sm_80", 4, 4, 1, 1),
        ("sm_80", 4, 0, 1, 1),
        ("sm_80", 4, 8, 2, 2),
        ("sm_80", 4, 128, 32, 32),
        ("sm_80", 4, 132, 1, 1),
        ("sm_80", 2, 2, 1, 1),
        ("sm_80", 16, 16, 4, 1),
        ("sm_80", 16, 128, 32, 8),
        ("sm_80", 16, 144, 4, 1),
        ("gfx942", 4, 4, 2, 1),
        ("gfx942", 4, 128, 64, 32),
        ("gfx942", 8, 136, 4, 1),
        ("gfx942", 8, 144, 8, 2),
        ("gfx942", 16, 16, 8, 1),
        ("gfx950", 4, 4, 1, 1),
        ("gfx950", 16, 16, 4, 1),
        ("gfx950", 16, 128, 32, 8),
    ],
)
def test_strided_reads(arch, width, stride, cycles, ways):
    read, _, _ = measure(arch, width, lambda lane: lane * stride)
    assert (read.writes, read.width, read.instructions) == (False, width, 3)
    assert (read.cycles, read.ways, read.conflicts) == (3 * cycles, ways, 3 * (cycles - cycles // ways))


@pytest.mark.parametrize(
    ("arch", "partners"),
    [
        ("sm_80", [*range(1, 8)]),
        ("gfx942", [1, 2, 3, 20, 21, 22, 23]),
        ("gfx950", [1, 2, 3, *range(12, 16), *range(20, 28)]),
        ("gfx1100", [1, 2, 3, 20, 21, 22, 23]),
        ("gfx1201", [*range(1, 8)]),
    ],
)
def test_which_lanes_share_a_phase_with_lane_0_in_wide_accesses(arch, partners):
    for other in range(1, arch_of(f"emu:{arch}").wave_size):
        read, write, _ = measure(arch, 16, lambda lane, other=other: {0: 0, other: 256}.get(lane, -1))
        assert (read.ways == 2, write.ways == 2) == (other in partners, other < 8), other


def test_the_report_sums_launches_and_prints_the_worst_first():
    with sanitize() as both:
        for _ in range(2):
            *_, one = measure("sm_80", 4, lambda lane: lane * 8)
    assert [access.conflicts for access in one.bank_conflicts] == [3, 1]
    assert str(both).splitlines() == [
        "sanitized launches: 2; accesses with bank conflicts: 2",
        "  probe.cpp:6: 4-byte read in probe on sm_80, 2-way, 6 of 12 cycles lost",
        "  probe.cpp:8: 4-byte write in probe on sm_80, 2-way, 2 of 4 cycles lost",
    ]
