"""A kernel of a code object, decoded once and then run any number of times."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from dispatcher_emu import check_launch

from dispatcher.errors import LaunchError, UnsupportedError
from dispatcher_isa import runtime
from dispatcher_isa.abi import CONSTANT, VECTOR, IsaJob, Step
from dispatcher_isa.code_object import CodeObject, Triple
from dispatcher_isa.counting import counters
from dispatcher_isa.decode import decode, instruction_class
from dispatcher_isa.disassembler import disassemble
from dispatcher_isa.faults import describe
from dispatcher_isa.syntax import UnknownError


class Executable:
    """The kernel `entry` of an AMD code object. `UnsupportedError` names an unknown instruction."""

    def __init__(self, binary: bytes, entry: str) -> None:
        self._object = code = CodeObject(binary, entry)
        steps: list[Step] = []
        self._texts: list[str] = []
        offsets: list[int] = []
        self._step_at = np.full(len(code.code) // 4 + 1, -1, np.int32)
        # The last one stops a wave that runs off the end.
        for offset, text in (*disassemble(code.code, code.arch.name), (len(code.code), "s_code_end")):
            try:
                parts = decode(text, code.arch)
            except UnknownError as unknown:
                raise UnsupportedError(
                    f"kernel {entry} for {code.arch.name}: the isa backend does not know {unknown}, "
                    f"in `{text}` at {offset:#x}"
                ) from None
            self._step_at[offset // 4] = len(steps)
            steps += parts
            self._texts += [text] * len(parts)
            offsets += [offset] * len(parts)
        self._steps = np.frombuffer(b"".join(map(bytes, steps)), Step)
        self._offsets = np.array(offsets, np.uint32)
        used = np.concatenate([self._steps["results"], self._steps["sources"]], axis=1)
        ends = (used["index"] + used["words"])[used["index"] != CONSTANT]
        self._vector_registers = int(ends.max(initial=VECTOR + 1)) - VECTOR
        runtime.library()  # Built now, so that launches from many threads do not each build it.

    def run(
        self,
        grid: Triple,
        block: Triple,
        shared_bytes: int,
        params: bytes,
        buffers: Mapping[str, tuple[int, int]],
    ) -> None:
        """Runs a grid of blocks on the packed arguments. `shared_bytes` is LDS beside the kernel's own.

        `buffers` has the first and the end address of all the host memory that the kernel may touch.
        A fault in the machine code is a `LaunchError`.
        """
        code, arch = self._object, self._object.arch
        lds_bytes = code.lds_bytes + shared_bytes
        threads = math.prod(block) * (min(block) > 0)
        limits = (
            ("the block's size", threads, 1, code.kernel[".max_flat_workgroup_size"]),
            ("the size of LDS", lds_bytes, code.lds_bytes, arch.shared_per_block),
        )
        check_launch(code.entry, arch, grid, block[0], *limits)
        packet, arguments = (
            code.packet(grid, block, lds_bytes),
            code.arguments(params, grid, block, shared_bytes),
        )
        constant = [(part.ctypes.data, part.ctypes.data + part.size, 0) for part in (packet, arguments)]
        regions = np.array([*((*span, 1) for span in buffers.values()), *constant, *code.segments], np.uint64)
        scalars = code.scalars(packet.ctypes.data, arguments.ctypes.data)
        executed = np.zeros(len(self._steps), np.uint64)
        tables = (self._steps, self._offsets, self._step_at, executed, regions, scalars)
        job = IsaJob(
            *(table.ctypes.data for table in tables),
            code_address=code.code_address,
            code_words=len(self._step_at),
            entry=self._step_at[code.entry_offset // 4],
            region_count=len(regions),
            vector_registers=self._vector_registers,
            grid=grid,
            block=block,
            block_id_at=code.block_id_at,
            wave_size=arch.wave_size,
            lds_bytes=lds_bytes,
            scratch_bytes=code.scratch_bytes,
            rdna=arch.generation if arch.family == "rdna" else 0,
            flushes_subnormals="matrix_flushes_subnormals" in arch.features,
            thread_id_registers=code.thread_id_registers,
        )
        if fault := runtime.run(job):
            raise LaunchError(
                f"kernel {code.entry} for {arch.name}, {describe(fault, job, buffers, self._name)}"
            )
        for counts in counters.get():
            for index in np.flatnonzero(executed):
                counts[instruction_class(self._texts[index])] += int(executed[index])

    def _name(self, step: int) -> str:
        return f"`{self._texts[step]}` at {self._offsets[step]:#x}"
