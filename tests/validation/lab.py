"""A plugin whose op needs no compiler, and whose devices go wrong on request."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import numpy as np

from dispatcher.errors import InputError, LaunchError
from dispatcher.plugin import (
    Backend,
    BackendStatus,
    Expected,
    LibraryDevice,
    Op,
    OpConfig,
    Output,
    Work,
    expect_sizes,
    hookimpl,
)

BOUND = 1e-3
DEVICES = ("card", "good", "close", "wrong", "hole", "moody", "picky", "slow", "west", "east")
MOODS = ("fine", "crash", "exit", "hang", "raise")


def log(event):
    if path := os.environ.get("LAB_LOG"):
        with Path(path).open("a") as file:
            file.write(f"{event} {os.getpid()} {os.environ.get('LAB_NODE', 'local')}\n")


class ScaleConfig(OpConfig):
    op: Literal["scale"] = "scale"
    data_type: Literal["fp16", "fp32"] = "fp32"
    factor: int = 2
    bounded: bool = True


class Scale(Op):
    name, config_type = "scale", ScaleConfig

    def parameters(self, config):
        return ("x",), ("mood",)

    def problem(self, config, arguments):
        return arguments["x"].shape

    def outputs(self, config, problem):
        return {"y": Output(problem, np.dtype(np.float32))}

    def work(self, call):
        return Work(1, 1, 0)

    def expected(self, call, inputs, sample):
        log("reference")
        rows = slice(None) if sample is None else sample.rows(len(inputs["x"]), 2, sample.suspects["y"][:, 0])
        value = inputs["x"][rows].astype(np.float64) * call.config.factor
        yield Expected("y", (rows,), value, np.full(value.shape, BOUND if call.config.bounded else np.inf))

    def sample_inputs(self, config, rng, **sizes):
        defaults = {"rows": 40, "columns": 24, "mood": "fine"}
        expect_sizes(self.name, sizes, defaults)
        rows, columns, mood = (defaults | sizes).values()
        return {"x": rng.integers(-99, 99, (rows, columns)).astype(np.float32), "mood": MOODS.index(mood)}


class LabDevice(LibraryDevice):
    def __init__(self, kind):
        self.kind, self.target, self.name = kind, f"lab:{kind}", f"<i>{kind}</i> device"
        self.emulated = kind not in ("card", "slow")  # These share a process, which saves time.

    @property
    def details(self):
        return {"driver": "7.1"}

    def refusal(self, op, call):
        if op != "scale":
            return "it only scales"
        return "it takes even rows only" if self.kind == "picky" and call.problem[0] % 2 else None

    def execute(self, op, call, inputs):
        log(f"start:{self.kind}")
        y = inputs["x"] * np.float32(call.config.factor)
        if self.kind == "close":
            y += np.float32(BOUND / 2)
        elif self.kind == "wrong":
            y[8:16, 4:8] += np.float32(20 * BOUND)
            y[11, 5] += 1
        elif self.kind == "hole":
            y[777 % len(y), 3] = np.nan
        elif self.kind == "slow":
            time.sleep(float(os.environ.get("LAB_SLOW_SECONDS", "0.3")))
        elif self.kind == "moody":
            act(MOODS[inputs["mood"]])
        log(f"end:{self.kind}")
        return {"y": y}, 0.25


def act(mood):
    if mood == "crash":
        print("last words", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGSEGV)
    elif mood == "exit":
        os._exit(7)
    elif mood == "raise":
        raise LaunchError("an illegal address")
    elif mood == "hang":
        child = subprocess.Popen(["sleep", "600"])  # As a compiler would be.
        log(f"hanging:{child.pid}")
        child.wait()


class Lab(Backend):
    name = "lab"

    def __init__(self):
        self._devices = {kind: LabDevice(kind) for kind in DEVICES}

    def status(self):
        return BackendStatus(list(self._devices.values()))

    def device(self, spec):
        if spec in ("west", "east") and spec != os.environ.get("LAB_NODE"):
            raise InputError(f"lab:{spec} is on another node")
        if (spec or "card") not in DEVICES:
            raise InputError(f"lab has no device {spec!r}")
        return self._devices[spec or "card"]


@hookimpl
def dispatcher_ops():
    return [Scale()]


@hookimpl
def dispatcher_backends():
    return [Lab()]
