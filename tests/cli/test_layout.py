import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dispatcher.plugin import get_architecture
from tests.amd_layouts import amd_layouts
from tests.backends.hip.toolchains import FIVE

IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"


def layouts(cli, arch):
    return json.loads(cli("layout", arch, "--json").stdout)["layouts"]


@pytest.mark.parametrize("arch", FIVE)
def test_every_element_is_where_amds_tables_put_it(cli, arch):
    tables = amd_layouts(get_architecture(arch))
    for drawn in layouts(cli, arch):
        a, b, d = tables[drawn["instruction"].split()[1]]
        theirs = [x[..., ::-1] for x in (b, a, d)] if drawn["form"] == "swapped" else (a, b, d)
        assert [drawn[name] for name in "ABC"] == [x.tolist() for x in theirs]


def test_nvidias_layout(cli):
    plain = layouts(cli, "sm_80")[0]
    # Lane 6 is thread 2 of group 1.
    assert plain["A"][6] == [[1, 4], [1, 5], [9, 4], [9, 5], [1, 12], [1, 13], [9, 12], [9, 13]]
    assert plain["B"][6] == [[4, 1], [5, 1], [12, 1], [13, 1]]
    assert plain["C"][6] == [[1, 4], [1, 5], [9, 4], [9, 5]]


@pytest.mark.parametrize(
    ("arch", "forms"),
    [("sm_80", {"plain"}), ("gfx942", {"swapped"}), ("gfx1201", {"swapped"}), ("gfx1100", set())],
)
def test_which_form_feeds_the_next_product(cli, arch, forms):
    assert {drawn["form"] for drawn in layouts(cli, arch) if drawn["c_is_next_a"]} == forms


def test_the_terminal_picture(cli):
    text = cli("layout", "gfx942", "--shape", "16x16x16").stdout
    plain, swapped = (part.split("C, 16 x 16")[1].splitlines() for part in text.split("A and B swapped"))
    assert plain[2 + 4].split() == ["4", "|", *map(str, range(16, 32))]
    assert swapped[2 + 4].split() == ["4", "|", *(str(4 + column // 4 * 16) for column in range(16))]


@pytest.mark.parametrize(
    ("image", "arguments"),
    [
        ("mfma-16x16x16.svg", ["gfx942", "--shape", "16x16x16"]),
        ("mfma-32x32x8.svg", ["gfx942", "--shape", "32x32x8"]),
        ("wmma-rdna3.svg", ["gfx1100"]),
    ],
)
def test_the_pictures_in_the_docs_are_the_commands(cli, image, arguments, tmp_path):
    assert cli("layout", *arguments, "--svg", tmp_path / image).exit_code == 0
    assert ElementTree.parse(tmp_path / image).getroot().tag.endswith("svg")
    assert (tmp_path / image).read_text() == (IMAGES / image).read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gfx94"], "did you mean 'gfx942'"),
        (["gfx1100", "--shape", "32x32x8"], "16x16x16"),
        (["gfx1100", "--lane", "32"], "expected 0 to 31"),
        (["gfx942", "--svg", "no/such/folder.svg"], "there is no folder"),
    ],
)
def test_mistakes(cli, arguments, message):
    result = cli("layout", *arguments)
    assert result.exit_code == 2 and message in result.stderr
