"""Reading text as people save it."""

import re
from pathlib import Path

from fabricsim.files.content import chunks, count_lines, count_word, encoding_of, holds_more, text_chunks
from fabricsim.files.paths import is_file
from fabricsim.spec.errors import InputError

_FIRST_JSON_KEY = re.compile(r'[\s\[]*\{\s*("[^"]+")')


def read_text(path: Path, limit_bytes: int, max_rows: int | None = None) -> str:
    """The text of a plain or gzipped file with plain newlines, from UTF-8, UTF-16, UTF-32 or Windows-1252.

    `max_rows` limits the lines under a header, or the objects of a JSON list, before any is parsed.
    """
    if max_rows is not None and is_file(path) and _has_more_rows(path, limit_bytes, max_rows):
        raise InputError(f"{path}: holds more than the limit of {max_rows:,} rows; give a part of it")
    raw = b"".join(chunks(path, limit_bytes))
    return raw.decode(encoding_of(raw), errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _has_more_rows(path: Path, limit_bytes: int, most: int) -> bool:
    if first_key := _FIRST_JSON_KEY.match(next(text_chunks(path, limit_bytes), "")):
        return holds_more(path, most, count_word(path, limit_bytes, first_key[1]))
    return holds_more(path, most + 1, count_lines(path, limit_bytes))
