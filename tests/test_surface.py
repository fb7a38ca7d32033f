"""What was released keeps working: nothing may leave the public surface."""

import inspect
from importlib import metadata

import pytest

import dispatcher
from tests.surface import LISTING, MODULES, describe, exported, surface


def test_nothing_public_has_gone():
    assert sorted(set(LISTING.read_text().splitlines()) - surface()) == []


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, False),
        (lambda a: 0, True),
        (lambda a, renamed=1: 0, True),
        (lambda a, b: 0, True),
        (lambda a, c=2, b=1: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda a, /, b=1: 0, True),
    ],
)
def test_additions_pass_and_other_changes_do_not(later, breaks):
    assert bool(set(describe("f", lambda a, b=1: 0)) - set(describe("f", later))) is breaks


@pytest.mark.parametrize("module", MODULES)
def test_public_classes_and_functions_have_docstrings(module):
    ours = {
        path: value
        for path, value in exported(module).items()
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith("dispatcher")
    }
    # A dataclass with no docstring gets its signature as one.
    bare = [path for path, it in ours.items() if not it.__doc__ or it.__doc__.startswith(f"{it.__name__}(")]
    assert bare == []


def test_the_version():
    assert dispatcher.__version__ == metadata.version("kernel-dispatcher")
