"""The file that `--save` writes.

    dispatcher-validation 2\\n        the format's version
    00000000000000012345\\n           how many bytes of the file are committed
    frame, frame, ...                a `Header`, then a `Record` for each finished case

A frame is its length and its CRC-32, as little-endian 32-bit integers, and then a MessagePack map. A record
is appended first and counted second. So a writer that is killed at any moment leaves a valid file, and a
file that is shorter than its count was cut short afterwards.

Version 1 has no `gaps` in its header, and calls an inconclusive case unsupported.
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgpack
import numpy as np
from pydantic import TypeAdapter

from dispatcher.core.contract.dtypes import is_float
from dispatcher.errors import InputError
from dispatcher.support.files import Kind, is_stream, whole_file
from dispatcher.validation.elements import Elements, PackedVector
from dispatcher.validation.report import CaseReport, DeviceRecord

VERSION = 2

_MAGIC = b"dispatcher-validation "
_FIRST_LINE = b"%s%d\n" % (_MAGIC, VERSION)
_COUNT = b"%020d\n"
_START = len(_FIRST_LINE) + len(_COUNT % 0)
_FRAME = struct.Struct("<II")
_INCONCLUSIVE_IN_1 = "there is nothing to check: "

SAVED = Kind.starting("a saved validation", _MAGIC)

T = TypeVar("T")


@dataclass(frozen=True)
class Header:
    suite: str
    targets: list[str]
    total: int
    created: str
    software: dict[str, str]
    gaps: list[str] = field(default_factory=list)
    """Those that the records do not show."""
    require_all: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Record:
    case: CaseReport
    devices: dict[str, DeviceRecord]
    """Those of its outcomes that no earlier record has."""
    elements: Elements


class ValidationWriter:
    """An earlier validation is replaced when the first case has finished, and not before."""

    def __init__(self, path: str | os.PathLike[str], header: Header) -> None:
        self._path, self._header = Path(path), header
        self._size = 0
        self._file: BinaryIO | None = None

    @staticmethod
    def check(path: str | os.PathLike[str]) -> None:
        if is_stream(path):
            raise InputError(f"cannot save to {os.fspath(path)}: it is a stream, not a regular file")

    def add(self, record: Record) -> None:
        frame = _frame(record)
        if self._file is None:
            frames = _frame(self._header) + frame
            self._size = _START + len(frames)
            with whole_file(self._path, SAVED) as file:
                file.write(_FIRST_LINE + _COUNT % self._size + frames)
            self._file = self._path.open("r+b", buffering=0)
            return
        try:
            self._file.seek(self._size)
            while frame:
                frame = frame[self._file.write(frame) :]
            os.fsync(self._file.fileno())
            self._size = self._file.tell()
            os.pwrite(self._file.fileno(), _COUNT % self._size, len(_FIRST_LINE))
        except OSError as error:
            raise InputError(
                f"cannot write {self._path}: {error.strerror}; it keeps the earlier cases"
            ) from None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _frame(value: Header | Record) -> bytes:
    body: bytes = msgpack.packb(dataclasses.asdict(value), default=str, unicode_errors="backslashreplace")
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


class Reader:
    """Reads one record at a time. Any fault is an `InputError` that names the file and the cause."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        self._version, self._end = self._first_lines()
        self.header, self._first = self._read(_START, _HEADER)

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each with its offset, for `record`."""
        offset = self._first
        while offset < self._end:
            record, following = self._record(offset)
            try:
                _check(record, self.header)
            except (ValueError, TypeError, SyntaxError) as error:
                raise self._damaged(f"case {record.case.name!r}: {error}") from None
            yield offset, record
            offset = following

    def record(self, offset: int) -> Record:
        return self._record(offset)[0]

    def is_copy_of(self, other: Reader) -> bool:
        """Whether both hold one run. A copy that was made while the file grew is the shorter."""
        end, size = min(self._end, other._end), 2**20
        return all(
            self._bytes(offset, min(size, end - offset)) == other._bytes(offset, min(size, end - offset))
            for offset in range(_START, end, size)
        )

    def _bytes(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)

    def _record(self, offset: int) -> tuple[Record, int]:
        record, following = self._read(offset, _RECORD)
        return _from_version_1(record) if self._version == 1 else record, following

    def _first_lines(self) -> tuple[int, int]:
        """The version, and the committed size."""
        if not self._file.seekable():
            raise InputError(f"{self.name} is a pipe; expected a file")
        start = self._file.read(_START + 16)
        size = self._file.seek(0, os.SEEK_END)
        if not start:
            raise InputError(f"{self.name} is empty: it was truncated, or never written")
        if not _MAGIC.startswith(start[: len(_MAGIC)]):
            raise InputError(
                f"{self.name} is not a saved validation; `dispatcher validate --save FILE` writes one"
            )
        version = re.match(rb"(\d+)\r?\n", start[len(_MAGIC) :])
        if version and int(version[1]) > VERSION:
            raise InputError(
                f"{self.name} has the newer format version {int(version[1])}, and this release reads "
                f"up to version {VERSION}; upgrade kernel-dispatcher"
            )
        if size < _START:
            raise InputError(f"{self.name} is truncated: it has only {size} bytes")
        lines = re.match(_MAGIC + rb"([1-9])\n(\d{20})\n", start)
        if lines is None:
            raise self._damaged(
                "its line ends were converted" if b"\r\n" in start else "its first lines are wrong"
            )
        if size < int(lines[2]):
            raise InputError(f"{self.name} is truncated: it has {size:,} of {int(lines[2]):,} bytes")
        return int(lines[1]), int(lines[2])

    def _read(self, offset: int, adapter: TypeAdapter[T]) -> tuple[T, int]:
        length, checksum = _FRAME.unpack(self._bytes(offset, _FRAME.size).ljust(_FRAME.size, b"\xff"))
        end = offset + _FRAME.size + length
        if end > self._end or zlib.crc32(body := self._file.read(length)) != checksum:
            raise self._damaged(f"the checksum of the record at byte {offset:,} is wrong")
        try:
            return adapter.validate_python(msgpack.unpackb(body)), end
        except (ValueError, TypeError):
            raise self._damaged(f"the record at byte {offset:,} has the wrong fields") from None

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self.name} is damaged: {cause}")


_HEADER = TypeAdapter(Header)
_RECORD = TypeAdapter(Record)


def _from_version_1(record: Record) -> Record:
    outcomes = tuple(
        replace(outcome, status="inconclusive", message=outcome.message.removeprefix(_INCONCLUSIVE_IN_1))
        if outcome.status == "unsupported" and outcome.message.startswith(_INCONCLUSIVE_IN_1)
        else outcome
        for outcome in record.case.outcomes
    )
    return replace(record, case=replace(record.case, outcomes=outcomes))


def _vector(packed: PackedVector) -> Any:
    array = packed.unpack()
    if array.ndim != 1 or not (array.dtype.kind in "iub" or is_float(np.dtype(packed.dtype))):
        raise ValueError(f"{packed.dtype} is no number type")
    return array


def _check(record: Record, header: Header) -> None:
    """That the parts fit together, so that nothing later trips over a file from a faulty writer."""
    positions = record.elements.positions
    if [outcome.target for outcome in record.case.outcomes] != header.targets:
        raise ValueError("its targets are not the file's")
    for outcome in record.case.outcomes:
        maps = [outcome.heat_map, *(outcome.diagnosis.heat_maps if outcome.diagnosis else ())]
        if not all(each.cells and all(each.cells) for each in maps if each is not None):
            raise ValueError("a heat map is empty")
    for name, kept in positions.items():
        size, count = math.prod(kept.shape), len(_vector(kept.bound))
        if min(kept.shape, default=0) < 0 or size >= 2**63 or len(kept.shape) > 32:
            raise ValueError(f"{name} has shape {kept.shape}")
        if kept.indices is None:
            fits = count == size
        else:
            indices = _vector(kept.indices)
            ascending = indices.dtype.kind == "u" and bool(np.all(indices[1:] > indices[:-1]))
            fits = ascending and len(indices) == count and int(indices.max(initial=0)) < size
        if not fits:
            raise ValueError(f"the positions of {name} do not fit its shape")
        for values in record.elements.values.values():
            if name not in values or len(_vector(values[name])) != count:
                raise ValueError(f"values of {name} are missing")
