"""JSON files: whole ones, such as results and model configs, and the records that other tools write."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from fabricsim.files.content import text_chunks
from fabricsim.files.paths import is_file
from fabricsim.files.text import read_text
from fabricsim.files.versions import check_format
from fabricsim.spec.errors import InputError

Model = TypeVar("Model", bound=BaseModel)

MAX_DEPTH = 100

_START = re.compile(r"\s*(?:(?:#|//|```).*\n\s*)*(?:\[\s*)?\{")
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//|```).*)*")
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])


class Nesting:
    """Follows the depth of JSON that arrives in pieces, since parsers recurse until they crash."""

    def __init__(self, path: Path) -> None:
        self._path, self._depth, self._in_string, self._escape = path, 0, 0, b""

    def check(self, piece: bytes) -> None:
        piece = _ESCAPE.sub(b"", self._escape + piece)
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        if marks := piece.translate(None, _NOT_STRUCTURE).replace(b'""', b""):
            codes = np.frombuffer(marks, np.uint8)
            in_string = (np.cumsum(codes == ord('"')) + self._in_string) % 2
            depths = np.cumsum(_DEPTH_CHANGE[codes] * (1 - in_string)) + self._depth
            self._depth, self._in_string = int(depths[-1]), int(in_string[-1])
            if depths.max() > MAX_DEPTH:
                raise InputError(f"{self._path}: nested deeper than the limit of {MAX_DEPTH} levels; check the file")


class _Ambiguous(Exception):
    """A repeated key or a number that is not finite, which Python's parser accepts and JSON leaves undefined."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*mapping, None], strict=False) if key != kept)
        raise _Ambiguous(f"the key '{repeated[:40]}' is given twice; keep one")
    return mapping


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise _Ambiguous(f"holds {text[:40]}, which is not a finite number; replace it")
    return number


def read_json(path: Path, limit_bytes: int, expected: str, *, finite: bool = True) -> dict[str, Any]:
    """The object in a file. Messages ask for what is `expected`, such as 'a file from `fabricsim calibrate`'."""
    nesting = Nesting(path)
    # A pipe can be read only once.
    for text in text_chunks(path, limit_bytes) if is_file(path) else ():
        nesting.check(text.encode())
    text, number = read_text(path, limit_bytes), _finite if finite else float
    try:
        data = json.loads(text, object_pairs_hook=_unique_keys, parse_float=number, parse_constant=number)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg}); give {expected}") from None
    except _Ambiguous as error:
        raise InputError(f"{path}: {error}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: not valid JSON (a number too long, or a list too deep); give {expected}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}: not a JSON object; give {expected}")
    return data


def read_stored(path: Path, limit_bytes: int, readable: int, expected: str) -> dict[str, Any]:
    """A file that fabricsim wrote, whose `format` must be `readable`."""
    data = read_json(path, limit_bytes, expected)
    if "format" not in data:
        raise InputError(f"{path}: format: missing, so fabricsim did not write this; give {expected}")
    check_format(path, data["format"], readable)
    return data | {"format": readable}


def starts_as_json(text: str) -> bool:
    return bool(_START.match(text))


def json_objects(path: Path, text: str, fix: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Objects one after another, or a list of them, each with its first line."""
    decoder, end, start, line = json.JSONDecoder(), 0, 0, 1
    while (match := _BETWEEN_OBJECTS.match(text, end)) and match.end() < len(text):
        line, start = line + text.count("\n", start, match.end()), match.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}:{line}: not a whole JSON object; {fix}")
        yield line, record


def parse_record(model: type[Model], place: str, record: dict[str, Any], fix: str) -> Model:
    try:
        return model.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        where = [place, ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ").lower()]
        raise InputError(f"{': '.join(filter(None, where))}; {fix}") from None
