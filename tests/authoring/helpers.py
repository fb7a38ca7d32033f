import os
from pathlib import Path
from types import FunctionType

import numpy as np
import pytest

from dispatcher import kernel, setup_dispatcher
from tests.conftest import GPU
from tests.support import gpu_problem, lacking

# `make test-isa` sets it, and then these tests run as the machine code of each.
ARCHITECTURES = os.environ.get("DISPATCHER_TEST_ISA_ARCHITECTURES", "").split()

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "kernels"
X = np.arange(128, dtype=np.float32)


def targets(*usual):
    """Those named, and a GPU."""
    return pytest.mark.parametrize("target", [f"isa:{name}" for name in ARCHITECTURES] or [*usual, GPU])


def on(target, made):
    if target.startswith("isa") and (problem := gpu_problem("isa")):
        lacking("disassembler", problem)
    return setup_dispatcher(made, target)


def probe(source, target="emu", signature="(n)->(n)", reference=lambda x: x, **options):
    """A dispatcher of the function `probe` in `source`, whose file is probe.cu."""
    code = reference.__code__.replace(co_filename="<cell>")
    named = FunctionType(code, reference.__globals__, "probe", None, reference.__closure__)
    return on(target, kernel(source, signature=signature, **{"threads": 128, "grid": 1} | options)(named))
