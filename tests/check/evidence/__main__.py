"""Repeats the figures of docs/check.md: `python -m tests.check.evidence [faults] [calls] [peers]`.

What needs a GPU is skipped without one, and the random calls then run on emulators. It exits with 1 if a
planted fault passes or a correct result fails.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.check.evidence import calls, faults, peers
from tests.conftest import BOTH_VENDORS, GPU, OTHER_AMD
from tests.support import gpu_problem

PARTS = {"faults": faults, "calls": calls, "peers": peers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), default=list(PARTS))
    parser.add_argument("--tries", type=int, default=20, help="of each planted fault")
    parser.add_argument("--calls", type=int, help="random calls: 10,000 on a GPU, else 600")
    parser.add_argument("--target", action="append", dest="targets", help="of the random calls")
    options = parser.parse_args()
    options.gpu = None if gpu_problem(GPU.values[0]) else GPU.values[0]
    options.targets = options.targets or ([options.gpu] if options.gpu else [*BOTH_VENDORS, *OTHER_AMD])
    options.calls = options.calls or (10_000 if options.targets == [options.gpu] else 600)
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    workers = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        verdicts = [PARTS[name].report(pool, options) for name in options.parts]
    sys.exit(not all(verdicts))
