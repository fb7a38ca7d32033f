"""Plans the one kernel of an append, for every architecture."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dispatcher.ops.common.interface import Interface
from dispatcher.ops.common.kv_scales import add_scales
from dispatcher.ops.common.rotary.angles import add_angles
from dispatcher.ops.kv_append.config import KvAppendConfig
from dispatcher.ops.kv_append.problem import OUTPUTS, AppendCall, AppendProblem, token_major
from dispatcher.ops.kv_append.tuning import TILES
from dispatcher.plugin import Architecture, Kernel, Launch, Plan, Variant

_MAX_THREADS, _ACCESS_BYTES = 1024, 16
_MAX_ELEMENTS = 2**31
"""Of a new tensor. The kernel counts its threads in 32 bits."""


class PortableAppend(Variant[KvAppendConfig, AppendProblem]):
    op = "kv_append"
    name = "portable"
    takes_scalars = True

    def refusal(self, call: AppendCall, arch: Architecture) -> str | None:
        if any(call.arguments[name].size + _MAX_THREADS >= _MAX_ELEMENTS for name in call.problem.heads):
            return "it takes fewer than 2^31 elements in each of q, k and v"
        return None

    def kernels(self, call: AppendCall, arch: Architecture) -> Iterable[Kernel]:
        return [_launch(call, arch, run).kernel for run in dict.fromkeys((_widest_run(call.config), 1))]

    def plan(self, call: AppendCall, arch: Architecture) -> Plan:
        run = _widest_run(call.config)
        accessed = [
            call.arguments[name] for name in (*call.problem.heads, "cos", "sin") if name in call.arguments
        ]
        for tensor in (*accessed, *call.outputs.values()):
            if not tensor.has_aligned_rows(min(run * tensor.dtype.itemsize, _ACCESS_BYTES)):
                run = 1
        launch = _launch(call, arch, run)
        return Plan(
            (launch,) if launch.grid[0] else (), notes={"access_bytes": run * call.config.dtype.itemsize}
        )


def _widest_run(config: KvAppendConfig) -> int:
    return math.gcd(_ACCESS_BYTES // config.dtype.itemsize, config.hdim, config.columns("v"), config.pairs)


def _launch(call: AppendCall, arch: Architecture, run: int) -> Launch:
    tile = TILES.choice(arch)
    config, problem, given, interface = call.config, call.problem, call.arguments, Interface.of(call, run)
    interface.constants = {
        "Element": config.dtype,
        "Stored": config.kv_dtype,
        "kHalfSplit": config.style == "half",
        "kRun": run,
        "kHeads": tile.heads,
    }
    positions = given.get("positions")
    positions = positions and positions.broadcast_to((problem.batch, problem.seqlen))
    add_angles(interface, config, {**given, "positions": positions}, 0, run)
    interface.add_tensors(
        "const kd::i32*", 1, **{key: given.get(key) for key in ("cu_seqlens_q", "seqlens_k")}
    )
    interface.add_tensors("const kd::i32*", 2, block_table=given.get("block_table"))
    interface.add("i32", sequences=problem.sequences, room=problem.room, pages=problem.pages)
    interface.add("Divisor", page_size=max(problem.page_size, 1), tokens=max(problem.seqlen, 1))

    new = {name: token_major(given[name], problem.new_axes) for name in problem.heads}
    out = {name: token_major(call.outputs[OUTPUTS[name]], problem.axes_of(name)) for name in problem.heads}
    interface.add_tensors("const Element*", 4, q=new.get("q"), k=new["k"], v=new["v"])
    interface.add_tensors("Element*", 4, q_out=out.get("q"))
    interface.add_tensors("Stored*", 4, k_cache=out["k"], v_cache=out["v"])
    add_scales(interface, call, problem.heads["k"])

    heads, columns = [problem.heads.get(name, 0) for name in "qkv"], [config.columns(name) for name in "qkv"]
    groups, chunks = (
        [-(-count // tile.heads) for count in heads],
        [-(-n // (2 * run)) for n in columns],
    )
    q, k, v = (-(-problem.tokens * a * b // tile.threads) for a, b in zip(groups, chunks, strict=True))
    interface.add("i32", all_tokens=problem.tokens, rotary_chunks=config.pairs // run)
    interface.add("i32[3]", heads=heads, columns=columns, first_blocks=(0, q, q + k))
    interface.add("Divisor[3]", groups=[max(count, 1) for count in groups], chunks=chunks)
    return interface.launch("kv_append/append.cpp", "kv_append", q + k + v, tile.threads, 0)
