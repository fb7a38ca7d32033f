"""Opens a GGUF file, or all the parts of a split one."""

from __future__ import annotations

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dispatcher.errors import DispatcherError, InputError, UnsupportedError

_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufFile:
    path: Path
    fields: dict[str, Any]
    tensors: dict[str, Any]
    """The `gguf` package's, which map the file and have read nothing yet."""

    def value(self, key: str, default: Any = None) -> Any:
        try:
            return self.fields[key].contents() if key in self.fields else default
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is damaged: its {key} is not UTF-8") from None


def open_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Any part of a split file stands for the whole."""
    given = _open_part(Path(path).expanduser())
    count = given.value("split.count", 1)
    if count in (0, 1):  # A merged file says 0.
        return given
    name = _PART.fullmatch(given.path.name)
    if name is None or not isinstance(count, int):
        raise InputError(
            f"{given.path} is one of {count} parts; expected names such as NAME-00001-of-{count:>05}.gguf"
        )
    parts = []
    for index in range(count):
        part = _open_part(given.path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}{name[2]}"))
        if (part.value("split.no"), part.value("split.count")) != (index, count):
            raise InputError(f"{part.path} is not the part that its name says: {index + 1} of {count}")
        parts.append(part)
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    # A lost output.weight would pass for tied embeddings.
    counts = {part.value("split.tensors.count", len(tensors)) for part in parts}
    if counts | {sum(len(part.tensors) for part in parts)} != {len(tensors)}:
        raise InputError(f"the parts of {given.path} lack or repeat a tensor; expected those of one split")
    return GgufFile(parts[0].path, parts[0].fields, tensors)


def _open_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if start[:4] != b"GGUF":
            hint = ", but a Git LFS pointer: run git lfs pull" if start == b"version " else ""
            raise InputError(f"{path} is {'not a GGUF file' if start else 'empty'}{hint}")
        if start[4:7] == bytes(3):
            raise UnsupportedError(f"{path} is big-endian; expected a little-endian GGUF file")
        reader = _Reader(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except DispatcherError:
        raise
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or of an unknown version: {error}") from None
    return GgufFile(path, reader.fields, {tensor.name: tensor for tensor in reader.tensors})


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's own reads past the end unawares, and takes many seconds over a vocabulary."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)

    def _expect_bytes(self, end: int) -> None:
        if end > len(self.data):
            raise InputError(
                f"{self._path} is truncated: it has {len(self.data):,} bytes, and needs at least {end:,}; "
                "download it again, or join its pieces if it came as .part1of2 and so on"
            )

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._expect_bytes(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _get_field_parts(self, start: int, kind: int) -> tuple[int, list[Any], list[int], list[Any]]:
        """The size, the parts, which of them are values, and the types."""
        if kind == gguf.GGUFValueType.ARRAY:
            item, count = struct.unpack("<IQ", self._get(start, np.uint8, 12))
            types, at = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(item)], start + 12
            if item in self.gguf_scalar_to_np:
                numbers = self._get(at, self.gguf_scalar_to_np[item], count)
                return 12 + numbers.nbytes, [numbers], [0], types
            if item == gguf.GGUFValueType.STRING:
                data: Any = np.asarray(self.data)
                strings = []
                for left in range(count, 0, -1):
                    self._expect_bytes(at + 8 * left)
                    first, at = at + 8, at + 8 + _LENGTH.unpack_from(data, at)[0]
                    strings.append(data[first:at])
                return at - start, strings, list(range(count)), types
        return super()._get_field_parts(start, kind)  # type: ignore[no-any-return]

    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        for field in fields:
            if (kind := int(field.parts[4][0])) not in gguf.GGML_QUANT_SIZES:
                raise UnsupportedError(f"{self._path}: {field.name} has the unknown GGUF type {kind}")
        super()._build_tensors(start, fields)
