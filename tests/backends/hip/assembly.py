"""Follows values through AMD assembly."""

import re

_REGISTERS = re.compile(r"\b([va])(?:(\d+)\b|\[(\d+):(\d+)\])")
_MATRIX = re.compile(r"v_(mfma|wmma)")
_NO_RESULT = re.compile(r"ds_(write|store)|\w+_store|v_cmp|v_read|s_")
_UPDATES = re.compile(r"v_(dual_)?f?mac|v_(fma|mad)_mix(lo|hi)")
_FRESH = re.compile(r"v_(dual_)?max|\w+_load|ds_read")
_WIDE_LOAD = re.compile(r"global_load_(dwordx4|b128)")
_LDS_WAIT = re.compile(r"s_waitcnt .*lgkmcnt\(0\)|s_wait_\w*dscnt (0x)?0$")
_EXCHANGE = re.compile(r"ds_b?permute|ds_swizzle|v_permlane|v_read(first)?lane|\w+_dpp")


def _registers(text):
    return {
        f"{file}{index}"
        for file, one, first, last in _REGISTERS.findall(text)
        for index in range(int(one or first), int(one or last) + 1)
    }


class Assembly:
    def __init__(self, text):
        self.lines, labels = [], {}
        for line in (line.partition(";")[0].strip() for line in text.splitlines()):
            if line.endswith(":"):
                labels[line[:-1]] = len(self.lines)
            elif re.match(r"(v|s|ds|global|flat|scratch|buffer)_", line):
                self.lines += line.split(" :: ")
        self._next = []
        for at, line in enumerate(self.lines):
            falls = not line.startswith(("s_branch", "s_endpgm")) and at + 1 < len(self.lines)
            jumps = [labels[line.split()[1]]] if re.match("s_c?branch", line) else []
            self._next.append([at + 1] * falls + jumps)

    def main_loop(self):
        """The indices of the lines of the innermost loop around the first matrix instruction."""
        before = [[] for _ in self.lines]
        for at, following in enumerate(self._next):
            for other in following:
                before[other].append(at)
        start = next(at for at, line in enumerate(self.lines) if _MATRIX.match(line))
        loop, inside = set(), set(range(len(self.lines)))
        while start in inside:
            after, ahead = (
                [[to for to in own if to in inside] for own in edges] for edges in (self._next, before)
            )
            cycles = _reachable(after, start) & _reachable(ahead, start)
            if not cycles:
                break
            loop, inside = cycles, {at for at in cycles - {0} if cycles.issuperset(before[at])}
        return sorted(loop)

    def early_barriers(self):
        """The indices of the barriers that some path reaches with a write to LDS still in flight."""
        unwaited = [[] if _LDS_WAIT.match(line) else self._next[at] for at, line in enumerate(self.lines)]
        writes = [at for at, line in enumerate(self.lines) if line.startswith(("ds_write", "ds_store"))]
        reached = _reachable([*unwaited, writes], len(unwaited))
        return sorted(at for at in reached if re.match(r"s_barrier(_signal|$)", self.lines[at]))

    def uses_of_products(self):
        """The main loop's lines that take a value computed from a matrix product: as the A or B of another
        product, to write it to LDS, or to pass it to another lane. A maximum counts as a new value."""
        found = {"products": [], "writes": [], "exchanges": []}
        derived = self._follow(_MATRIX, _FRESH)
        # Where a path loads no tile, the tile's registers hold anything, and that path does not write them.
        fetched = self._follow(_WIDE_LOAD, _MATRIX)
        for at in self.main_loop():
            line = self.lines[at]
            operands = [bool(_registers(operand) & derived[at]) for operand in line.split(",")]
            written = _registers(line.partition(",")[2]) - fetched[at]
            if _MATRIX.match(line) and any(operands[1:3]):
                found["products"].append(line)
            elif line.startswith(("ds_write", "ds_store")) and written & derived[at]:
                found["writes"].append(line)
            elif _EXCHANGE.match(line) and any(operands[1:]):
                found["exchanges"].append(line)
        return found

    def _follow(self, origin, end):
        """Before each line, the registers that may hold a value computed from `origin` but not by `end`."""
        states, pending = {0: frozenset()}, {0}
        while pending:
            pending.remove(at := min(pending))
            state, line = states[at], self.lines[at]
            if not _NO_RESULT.match(line):
                result, _, sources = line.partition(",")
                inherits = _registers(line if _UPDATES.match(line) else sources) & state
                derived = origin.match(line) or (inherits and not end.match(line))
                state = state | _registers(result) if derived else state - _registers(result)
            for following in self._next[at]:
                if following not in states or not state <= states[following]:
                    states[following] = state | states.get(following, frozenset())
                    pending.add(following)
        return states


def _reachable(edges, start):
    seen, pending = set(), [start]
    while pending:
        fresh = set(edges[pending.pop()]) - seen
        seen |= fresh
        pending += fresh
    return seen
