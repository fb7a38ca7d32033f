from dataclasses import dataclass

import pytest

from dispatcher.plugin import get_architecture
from dispatcher.tuning.table import Table, describe


@dataclass(frozen=True)
class Choice:
    rows: int
    staged: bool = False
    stages: int = 1


TEXT = """
    arch    hdim    | staged  rows
    tma     64      | yes     1     # A feature.
    rdna3   *       | no      2
    # A comment.
    nvidia  64,128  | no      3
    *       128     | no      5
    nvidia  64,128  | no      4
"""


@pytest.mark.parametrize(
    ("arch", "hdim", "rows"),
    [
        ("sm_90", 64, [1]),
        ("sm_90", 128, [3, 4]),
        ("gfx1100", 7, [2]),
        ("gfx1200", 128, [5]),
        ("sm_80", 12, []),
    ],
)
def test_the_first_matching_row_decides_and_brings_its_alternatives(arch, hdim, rows):
    choices = Table("t", Choice, TEXT).choices(get_architecture(arch), hdim=hdim)
    assert [choice.rows for choice in choices] == rows


def test_columns_go_by_name():
    arch = get_architecture("sm_90")
    assert describe(Table("t", Choice, TEXT).choice(arch, hdim=64)) == "rows=1 staged=True"
    with pytest.raises(ValueError, match="unknown column 'stagd'"):
        Table("t", Choice, TEXT.replace("staged", "stagd")).choice(arch, hdim=64)
