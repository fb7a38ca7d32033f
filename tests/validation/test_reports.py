"""The HTML page, in a real browser, and the JUnit file."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from dispatcher import validate
from dispatcher.validation.suite import Suite
from tests.support import lacking
from tests.validation.helpers import MARKUP, scale_suite, without_network

NAME = MARKUP + "<script>document.title = 'ran'</script><img src=x>"
SHOWN = NAME.replace("\x1b", "\\x1b")

# It looks at the page from outside, since the page itself allows no script.
INSPECTOR = """<iframe src="page.html" width="420" height="800" onload="inspect(this.contentWindow)"></iframe>
<script>function inspect(view) {
  const page = view.document, all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const rows = () => all('#matrix tbody tr').filter(row => row.offsetHeight).length;
  const fault = page.querySelector(page.querySelector('td.failed a').getAttribute('href'));
  const map = fault.querySelector('rect.frame').getBoundingClientRect();
  const cell = fault.querySelector('.cells .level5'), at = cell.getBoundingClientRect();
  const facts = {
    title: page.title,
    names: all('#matrix summary').map(name => name.textContent),
    matrix: all('#matrix tbody tr').map(row => all('td', row).map(cell => cell.innerText)),
    foreign: all('script, img, link, #x, #devices i').length
      + view.performance.getEntriesByType('resource').length,
    command: fault.querySelector('.command').textContent,
    hottest: [(at.top - map.top) / map.height, (at.left - map.left) / map.width],
    colours: new Set(all('.cells path', fault).map(cell => view.getComputedStyle(cell).fill)).size,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    rows: [rows(), (page.querySelector('#only').click(), rows())],
  };
  document.body.textContent = 'FACTS' + JSON.stringify(facts);
}</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, lab_plugin):
    folder = tmp_path_factory.mktemp("reports")
    cases = scale_suite(NAME, sizes={"rows": 41, "mood": "raise"})["case"] + [{"config": {"op": "rope"}}]
    targets = ["lab:close", "lab:wrong", "lab:picky", "lab:moody"]
    files = {"html": folder / "page.html", "junit": folder / "junit.xml"}
    validate({"name": "</title>suite", "case": cases}, targets, workers=1, **files)
    return folder


def test_the_page_in_a_browser(folder):
    browser = shutil.which("chromium") or lacking("browser", "Chromium is not installed")
    (folder / "inspector.html").write_text(INSPECTOR)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    command = [browser, *flags, f"--user-data-dir={folder / 'profile'}", (folder / "inspector.html").as_uri()]
    no_bus = os.environ | dict.fromkeys(["DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"], "disabled:")
    done = subprocess.run(without_network(command), env=no_bus, capture_output=True, text=True, timeout=300)
    found = re.search(r"FACTS(\{.*\})</body>", done.stdout)
    assert found, done.stdout + done.stderr
    facts = json.loads(html.unescape(found[1]))

    assert facts["title"] == "Failed: </title>suite"
    assert facts["names"] == [SHOWN, "rope 2"]
    assert facts["foreign"] == 0
    close, wrong, picky, moody, between = facts["matrix"][0]
    assert re.fullmatch(r"passed 0\.5\d\s+lab, 0\.25 ms", close.strip())
    assert wrong.startswith("failed")
    assert picky.startswith("unsupported")
    assert "even rows only" in picky
    assert moody.startswith("error")
    assert "at y[11, 5]" in between
    _, _, suite, target = shlex.split(facts["command"])
    assert ([case.name for case in Suite(suite)], target) == ([NAME], "--target=lab:wrong")
    assert facts["hottest"] == pytest.approx([11 / 41, 5 / 24], abs=0.01)
    assert facts["colours"] == 3
    assert facts["overflow"] <= 0
    assert facts["rows"] == [2, 1]


def test_junit_keeps_to_the_schema(folder):
    """That of Jenkins' xUnit plugin, junit-10.xsd: each element's children, needed and other attributes."""
    totals, problem = {"tests", "failures", "errors"}, (set(), set(), {"type", "message"})
    schema = {
        "testsuites": ({"testsuite"}, set(), {"name", "time", *totals}),
        "testsuite": ({"testcase"}, {"name", *totals}, {"skipped", "timestamp", "hostname"}),
        "testcase": ({"skipped", "error", "failure"}, {"name"}, {"time", "classname"}),
    } | dict.fromkeys(["skipped", "error", "failure"], problem)
    for element in ElementTree.parse(folder / "junit.xml").iter():
        children, needed, optional = schema[element.tag]
        assert {child.tag for child in element} <= children
        assert needed <= element.attrib.keys() <= needed | optional


def test_junit_has_a_test_for_each_case_and_target(folder):
    root = ElementTree.parse(folder / "junit.xml").getroot()
    assert [root.get(total) for total in ("tests", "failures", "errors")] == ["10", "2", "2"]
    assert sum(int(suite.get("skipped")) for suite in root) == 5
    tests = {test.get("classname"): test for test in root.iter("testcase") if test.get("name") == SHOWN}
    assert {target: [child.tag for child in test] for target, test in tests.items()} == {
        "lab:close": [],
        "lab:wrong": ["failure"],
        "lab:picky": ["skipped"],
        "lab:moody": ["error"],
        "between targets": ["failure"],
    }
    assert root[-1][0][0].text.endswith("; nothing ran on lab:picky")
    assert "y[11, 5]" in tests["lab:wrong"][0].get("message")
    assert tests["lab:wrong"][0].text.splitlines()[-1].startswith("dispatcher validate ")
