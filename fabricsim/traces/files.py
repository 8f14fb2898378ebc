"""Reading and writing trace files."""

import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fabricsim.files.content import count_word, holds_more
from fabricsim.files.json_files import read_stored
from fabricsim.files.writing import write_atomically
from fabricsim.spec.base import validate
from fabricsim.spec.document import Document
from fabricsim.spec.errors import InputError
from fabricsim.spec.recognise import NEEDS_IMPORT, recognise
from fabricsim.traces.format import FORMAT, Trace
from fabricsim.traces.limits import MAX_FILE_BYTES, MAX_OPS

_EXPECTED = "a trace from `fabricsim capture` or `fabricsim import`"


def load_trace(path: Path) -> Trace:
    if recognise(path) == "profile":
        raise InputError(f"{path}: {NEEDS_IMPORT}")
    if holds_more(path, MAX_OPS, count_word(path, MAX_FILE_BYTES, '"kind"')):
        raise InputError(f"{path}: holds more than the limit of {MAX_OPS:,} ops; record fewer steps")
    data = read_stored(path, MAX_FILE_BYTES, FORMAT, _EXPECTED)
    if "programs" not in data:
        raise InputError(f"{path}: programs: missing, so this is not a trace; give {_EXPECTED}")
    return validate(Trace, Document(str(path), data))


def _lay_out(value: Any, depth: int) -> Iterator[str]:
    """JSON with one op to a line, so that people can read a trace and compare two. Iterators become lists."""
    indent = "\n" + " " * (depth + 1)
    if isinstance(value, Iterator):
        yield "["
        comma = ""
        while ops := [{"kind": op["kind"]} | op for op in islice(value, 1000)]:
            # One call for many ops is faster, and `kind` then marks where each begins.
            yield comma + indent + json.dumps(ops)[1:-1].replace(', {"kind": ', f',{indent}{{"kind": ')
            comma = ","
        yield "]"
    elif isinstance(value, dict) and value and (depth < 2 or value.keys() & {"blocks", "ops"}):
        for number, (key, item) in enumerate(value.items()):
            yield ("," if number else "{") + f"{indent}{json.dumps(key)}: "
            yield from _lay_out(item, depth + 1)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for number, item in enumerate(value):
            yield ("," if number else "[") + indent
            yield from _lay_out(item, depth + 1)
        yield "]"
    else:
        yield json.dumps(value)


def _encoded(texts: Iterable[str], compress: bool) -> Iterator[bytes]:
    compressor = zlib.compressobj(wbits=31)
    for text in texts:
        yield compressor.compress(text.encode()) if compress else text.encode()
    if compress:
        yield compressor.flush()


def write_trace(data: dict[str, Any], path: Path) -> None:
    """Write a trace's JSON form, gzipped if the name ends in .gz. Each block's `ops` is an iterator."""
    write_atomically(path, _encoded(chain(_lay_out(data, 0), "\n"), path.suffix.lower() == ".gz"))


def save_trace(trace: Trace, path: Path) -> None:
    data = trace.model_dump(mode="json", exclude_defaults=True)
    for block in (block for program in data["programs"] for block in program["blocks"]):
        block["ops"] = iter(block["ops"])
    write_trace(data, path)
