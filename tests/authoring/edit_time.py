"""`python -m tests.authoring.edit_time`: the seconds from an edit to `run`'s verdict, for each example."""

import runpy
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np

from dispatcher import setup_dispatcher
from tests.authoring.helpers import EXAMPLES
from tests.authoring.test_tutorials import NAMES

with tempfile.TemporaryDirectory() as folder:
    for name in NAMES:
        path, text = Path(folder, f"{name}.py"), (EXAMPLES / f"{name}.py").read_text()
        for _ in range(2):  # The first run of a process loads the emulator too.
            path.write_text(text.replace('SOURCE = """', f'SOURCE = """// {uuid.uuid4()}'))
            start = time.perf_counter()
            made = setup_dispatcher(runpy.run_path(str(path))[name], "emu:sm_80")
            made.run(**made.op.sample_inputs(made.config, np.random.default_rng(0)))
        print(f"{name}: {time.perf_counter() - start:.2f} s")
