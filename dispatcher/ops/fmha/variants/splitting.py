"""How the keys are divided among blocks, and the launches that this takes: see schedule.h."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from dispatcher.ops.common.attention.operands import MAX_LENGTH, Operands, padded
from dispatcher.ops.common.attention.sparse import TileMap
from dispatcher.ops.common.interface import Interface
from dispatcher.ops.fmha.tuning import SHARE_BYTES, HopperTile, PortableTile, Shape
from dispatcher.ops.fmha.variants.guard import guard_blocks, guard_interface, guard_launches
from dispatcher.plugin import DATA_TYPES, Architecture, Launch, PlanBuilder, TensorSpec

Tile = PortableTile | HopperTile

_MAX_SPLITS, _MAX_ROUNDS = 128, 8
# Times, as the bytes that one block would load meanwhile.
_BLOCK_START, _MERGE_LAUNCH = 5_000, 10_000
_LONE_BLOCK = 0.25
"""The time of a round with one block, against a full round: memory no longer limits it."""
_FULL_ROUNDS = 0.85
_SHORT_PART, _GAP_KEYS = 512, 128
"""In keys. The gap is what a block could load while it changes to another sequence."""
_AMD_ROUNDS = 4
"""More blocks than `PortableTile.blocks` often fit there."""
_FEWEST_TEAMS = 0.625
"""The part of them that is left beside prompts, and still keeps memory busy."""

_THREADS, _THREAD_BYTES, _THREAD_COLUMNS, _PARTS_AT_ONCE, _MAX_BLOCKS = 256, 24, 4, 4, 2**16
_MERGES_IN_UNIT, _ROWS_FOR_COPY = 4, 16
_SURVEY_WORDS, _SURVEY_BYTES = 4, 1024
_WORD = np.dtype(np.int32)


def lengths_vary(operands: Operands) -> bool:
    return operands.packed or "seqlens_k" in operands.given


def longest_queries(operands: Operands) -> int:
    """For heuristics alone, which take it that no packed sequence is empty."""
    problem = operands.problem
    if not operands.packed:
        return problem.seqlen_q
    return min(problem.seqlen_q - problem.batch + 1, int(operands.given.get("max_seqlen_q", MAX_LENGTH)))


def _may_be_uneven(operands: Operands, splits: int) -> bool:
    """Whether one block could outlast the others by more than it costs to find shares."""
    if not lengths_vary(operands) or operands.problem.batch < 2:
        return False
    given = operands.given
    longest = (
        given.get("max_seqlen_k", operands.problem.seqlen_k)
        if "cu_seqlens_k" in given
        else operands.typical_keys
    )
    return bool(longest > _SHORT_PART * splits)


def choose_splits(operands: Operands, arch: Architecture, tile: PortableTile | HopperTile) -> int:
    """The number with which the blocks, round after round, should be done first."""
    problem, rows = operands.problem, operands.typical_queries * operands.group
    items = max(problem.batch * problem.nhead_k * -(-rows // tile.rows), 1)
    tiles, slots = -(-operands.typical_keys // tile.keys), arch.units * tile.blocks
    tile_bytes = operands.config.kv_dtype.itemsize * tile.keys * (problem.hdim_q + problem.hdim_v)
    part_bytes = 2 * 4 * min(rows, tile.rows) * problem.hdim_v
    return _best_splits(items, tiles, slots, tile_bytes, part_bytes)


@lru_cache(maxsize=4096)  # A growing sequence asks the same until it has another tile.
def _best_splits(items: int, tiles: int, slots: int, tile_bytes: int, part_bytes: int) -> int:
    def time(splits: int) -> float:
        overhead, merge = (_BLOCK_START + part_bytes, _MERGE_LAUNCH) if splits > 1 else (_BLOCK_START, 0)
        mean, longest = tiles / splits * tile_bytes + overhead, -(-tiles // splits) * tile_bytes + overhead
        rounds = items * splits / slots
        return rounds * mean + _LONE_BLOCK * (-rounds % 1) * longest + _LONE_BLOCK * (longest - mean) + merge

    return min(range(1, max(min(tiles, _MAX_SPLITS, -(-_MAX_ROUNDS * slots // items)), 1) + 1), key=time)


def _team_count(team_size: int, slots: int, rounds: int) -> int:
    """As many as nearly fill a whole number of rounds."""
    while (
        rounds * slots % team_size > (1 - _FULL_ROUNDS) * rounds * slots and team_size <= slots * _MAX_ROUNDS
    ):
        rounds += 1
    return max(rounds * slots // team_size, 1)


@dataclass(slots=True)
class Schedule:
    """`tile` is the one for decoding, if the call has such a launch."""

    tile: Tile
    splits: int = 1
    """Equal parts, where there are no teams."""
    teams: int = 0
    team_size: int = 1
    most_queries: int = MAX_LENGTH
    part_rows: int = 0
    parts: TensorSpec | None = None
    denominators: TensorSpec | None = None
    """For each part, its row maximum and its sum."""
    survey: TensorSpec | None = None
    tile_map: TileMap = field(default_factory=TileMap)
    """For prefill."""

    @classmethod
    def for_decoding(
        cls, operands: Operands, arch: Architecture, tile: Tile, builder: PlanBuilder, most_queries: int = 0
    ) -> Schedule:
        """With `most_queries`, longer sequences are left to another launch."""
        if most_queries:
            return cls._by_lengths(operands, arch, tile, builder, most_queries)
        if not (splits := int(operands.given.get("num_splits", 0))):
            splits = choose_splits(operands, arch, tile)
            if _may_be_uneven(operands, splits):
                return cls._by_lengths(operands, arch, tile, builder, MAX_LENGTH)
        if splits == 1:
            return cls(tile)
        parts, denominators = _reserve_parts(operands, _row_count(operands) * splits, builder)
        return cls(tile, splits, parts=parts, denominators=denominators)

    @classmethod
    def _by_lengths(
        cls, operands: Operands, arch: Architecture, tile: Tile, builder: PlanBuilder, most_queries: int
    ) -> Schedule:
        problem, slots = operands.problem, arch.units * tile.blocks
        rows = problem.seqlen_q * operands.group
        row_tiles = -(-operands.typical_queries * operands.group // tile.rows)
        alike = problem.batch == 1 or not operands.packed
        team_size = max(problem.nhead_k * (row_tiles if alike else 1), 1)
        steps = problem.batch * (1 if alike else row_tiles)
        most = steps * -(-operands.typical_keys // tile.keys)
        rounds = min(problem.batch * team_size // slots or 1, _AMD_ROUNDS if arch.vendor == "amd" else 1)
        teams = max(min(_team_count(team_size, slots, rounds), most), 1)
        part_rows = min(tile.rows, rows)
        parts, denominators = _reserve_parts(operands, 2 * team_size * (teams - 1) * part_rows, builder)
        return cls(tile, 1, teams, team_size, most_queries, part_rows, parts, denominators)

    def surveyed(
        self, operands: Operands, arch: Architecture, prefill: Tile, grouped: bool, builder: PlanBuilder
    ) -> Schedule:
        """Adds the launch that lists the prompts for `prefill`."""
        problem, token_rows = operands.problem, operands.group if grouped else 1
        prompts = min(problem.batch, problem.seqlen_q // (self.most_queries + 1))
        room = problem.seqlen_q * token_rows // prefill.rows + prompts
        schedule = replace(self, survey=builder.scratch((_SURVEY_WORDS + 2 * room,), _WORD))
        interface = Interface.of(operands.call, "survey")
        operands.add_sequences(interface)
        schedule._add_line(interface, operands)
        interface.add("Divisor", prompt_rows=prefill.rows)
        interface.add(
            "i32",
            prompt_token_rows=token_rows,
            prompt_heads=problem.nhead_q // token_rows,
            prompt_slots=arch.units * prefill.blocks,
            room=room,
            fewest_teams=max(round(self.teams * _FEWEST_TEAMS), 1)
            if isinstance(prefill, HopperTile)
            else self.teams,
        )
        builder.add(
            interface.launch("fmha/forward/survey.cpp", "attention_survey", 1, _THREADS, _SURVEY_BYTES)
        )
        return schedule

    @property
    def item_counter(self) -> TensorSpec | None:
        """One that an earlier launch clears."""
        return self.survey.narrow(0, 3, 1) if self.survey else self.tile_map.counter

    def add_to(
        self, interface: Interface, operands: Operands, arch: Architecture, shape: Shape, tile: Tile
    ) -> int:
        """The rest of `Scheduled`, for a launch with that tile. Gives the most items that it can have."""
        grouped = bool(interface.constants["kGroupedRows"])
        if has_shares := self.teams > 0 and shape == "decode":
            items = self.teams * self.team_size
        elif self.survey:
            items = (self.survey.size - _SURVEY_WORDS) // 2 * (operands.k if grouped else operands.q).shape[1]
        else:
            items = operands.item_count(tile.rows, grouped) * self.splits
        interface.constants |= {
            "kHasShares": has_shares,
            "kHasList": self.survey is not None and not has_shares,
            "kStartsEarly": _starts_early(arch),
        }
        if shape == "decode":
            token = operands.group * self.splits
            head = operands.problem.seqlen_q * token
            strides = 0 if operands.packed else head * operands.k.shape[1], head, token
            interface.arguments.update(
                splits=self.splits, parts=self.parts, denominators=self.denominators, part_strides=strides
            )
        self._add_line(interface, operands, items)
        (self.tile_map if shape == "prefill" else TileMap()).add_to(interface)
        return items

    def _add_line(self, interface: Interface, operands: Operands, items: int = 0) -> None:
        interface.add("kd::i32*", survey=self.survey)
        interface.add("Divisor", team_size=self.team_size, tile_rows=self.tile.rows, tile_keys=self.tile.keys)
        interface.add(
            "i32",
            teams=self.teams,
            most_queries=self.most_queries,
            kv_heads=operands.problem.nhead_k,
            token_rows=operands.group,
            part_rows=self.part_rows,
            gap=-(-_GAP_KEYS // self.tile.keys),
            items=items,
        )

    def last_launches(self, operands: Operands, arch: Architecture) -> list[Launch]:
        """The merge and the guard, as far as they are needed."""
        if self.teams > 1 or self.survey:
            return [self.merge(operands, arch)]
        return [self.merge(operands, arch)] * (self.splits > 1) + guard_launches(operands, arch)

    def merge(self, operands: Operands, arch: Architecture) -> Launch:
        rows, group = _row_count(operands), operands.group
        copies, guards = 1, 0
        if self.teams:
            cuts, guards = (self.teams - 1) * self.team_size, guard_blocks(operands, arch)
            wanted = (
                1 if self.survey else min(operands.typical_queries * group, self.tile.rows) // _ROWS_FOR_COPY
            )
            copies = min(wanted, arch.units * _MERGES_IN_UNIT // (cuts or 1)) or 1
            blocks = guards + cuts * copies
        else:
            crews = _THREADS // (padded(operands.config.hdim_v) // _THREAD_COLUMNS)
            blocks = min(-(-rows // max(crews // -(-self.splits // _PARTS_AT_ONCE), 1)), _MAX_BLOCKS)
        interface = guard_interface(operands, "merge", guards)
        interface.constants |= {"kHasShares": self.teams > 0, "kPartsAtOnce": _PARTS_AT_ONCE}
        self._add_line(interface, operands)
        interface.add("const float*", parts=self.parts, denominators=self.denominators)
        interface.add("i32", rows=rows, splits=self.splits)
        interface.add(
            "Divisor",
            group=group,
            head_rows=operands.problem.seqlen_q * group or 1,
            sequence_heads=operands.problem.nhead_k or 1,
            copies=copies,
        )
        shared = _THREADS * _THREAD_BYTES + SHARE_BYTES
        return interface.launch(
            "fmha/forward/merge.cpp", "attention_merge", blocks, _THREADS, shared, _MERGES_IN_UNIT
        )


def _starts_early(arch: Architecture) -> bool:
    return "tma" in arch.features


def _row_count(operands: Operands) -> int:
    batch, heads, tokens, _ = operands.out.shape
    return batch * heads * tokens


def _reserve_parts(operands: Operands, count: int, builder: PlanBuilder) -> list[TensorSpec | None]:
    widths = (padded(operands.config.hdim_v), 2)
    return [builder.scratch((count, width), DATA_TYPES["fp32"]) if count else None for width in widths]
