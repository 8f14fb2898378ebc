"""A file's content in pieces: plain or gzipped, in any usual encoding, and measured before it is held in memory."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

from fabricsim.files.held import held
from fabricsim.spec.errors import InputError

# Real traces shrink 10 to 30 times; gzip can reach 1,030.
MAX_EXPANSION = 500
# Items are counted in this much of a file, which takes about a second.
COUNTED_BYTES = 2**28

# For each piece of a file in turn: its bytes, and the things in it.
Counts = Iterator[tuple[int, int]]

_CHUNK_BYTES = 2**16
# How far gzip expands is judged over this much content at a time.
_WINDOW_BYTES = 2**25
_GZIP_MARK = b"\x1f\x8b"
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file as it is stored, and its content."""
    try:
        with held(path).open("rb") as raw:
            # Gzip would read far ahead, and hide how much of the file a window came from.
            sips: Any = SimpleNamespace(read=lambda size: raw.read(min(size, 2**13)))
            is_gzip = raw.peek(2)[:2] == _GZIP_MARK
            yield raw, cast(IO[bytes], gzip.GzipFile(fileobj=sips, mode="rb")) if is_gzip else raw
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path}: the gzip data is damaged or cut short; copy the file again") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path") from None


def _content_bytes(path: Path) -> float:
    """Gzip records its size modulo 4 GiB, and only that of its last part; how its start expands settles the rest."""
    with _opened(path) as (raw, content):
        if content is raw:
            return held(path).stat().st_size
        expected = len(content.read(_WINDOW_BYTES)) / raw.tell() * held(path).stat().st_size
        raw.seek(-4, io.SEEK_END)
        recorded = int.from_bytes(raw.read(4), "little")
    recorded += max(0, round((expected - recorded) / 2**32)) * 2**32
    return recorded if expected / 2 < recorded < expected * 2 else expected


def chunks(path: Path, limit_bytes: int) -> Iterator[bytes]:
    """A file past the limit is refused at once, or if gzipped, within its first window."""
    with _opened(path) as (raw, content):
        size_bytes, read_bytes, window_start = float(held(path).stat().st_size), 0, 0
        while chunk := content.read(_CHUNK_BYTES):
            read_bytes += len(chunk)
            if content is not raw and read_bytes % _WINDOW_BYTES == 0 and raw.seekable():
                if (raw.tell() - window_start) * MAX_EXPANSION < _WINDOW_BYTES:
                    raise InputError(f"{path}: expands past the limit of {MAX_EXPANSION} times its size; check it")
                if not window_start:
                    size_bytes = _content_bytes(path)
                window_start = raw.tell()
            if max(size_bytes, read_bytes) > limit_bytes:
                unzipped = "" if content is raw else ", once unzipped,"
                raise InputError(
                    f"{path}: larger{unzipped} than the limit of {limit_bytes:,} bytes for this kind of file; "
                    "give a part of it"
                )
            yield chunk


def encoding_of(content: bytes) -> str:
    """Bytes that are not text have none, and their reader says what it expected."""
    import chardet

    found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)["encoding"]
    # This may be only the start of a file, and the rest need not be ASCII.
    return "utf-8" if found in (None, "ascii") else str(found)


def _decoded(path: Path, limit_bytes: int) -> Iterator[tuple[int, str]]:
    decoder = None
    for chunk in chunks(path, limit_bytes):
        decoder = decoder or codecs.getincrementaldecoder(encoding_of(chunk))(errors="replace")
        yield len(chunk), decoder.decode(chunk)


def text_chunks(path: Path, limit_bytes: int) -> Iterator[str]:
    return (text for _, text in _decoded(path, limit_bytes))


def holds_more(path: Path, most: int, counts: Counts) -> bool:
    """Whether a file holds more than `most` things. The rest of a large one is taken to be like its start."""
    read_bytes = total = 0
    for piece_bytes, count in counts:
        read_bytes, total = read_bytes + piece_bytes, total + count
        if total > most:
            return True
        if read_bytes >= COUNTED_BYTES:
            return total * _content_bytes(path) / read_bytes > most
    return False


def count_word(path: Path, limit_bytes: int, word: str) -> Counts:
    """Counting a word that each item has is a hundred times as fast as parsing the items."""
    tail = ""
    for piece_bytes, text in _decoded(path, limit_bytes):
        yield piece_bytes, text.count(word) + (tail + text[: len(word) - 1]).count(word)
        tail = text[len(text) + 1 - len(word) :]


def count_lines(path: Path, limit_bytes: int) -> Counts:
    """Counts the lines that are not blank."""
    tail = ""
    for piece_bytes, text in _decoded(path, limit_bytes):
        # The next piece may continue the last line. The added dot stops `splitlines` dropping it when empty.
        *lines, last = (tail + text + ".").splitlines()
        yield piece_bytes, len(list(filter(None, map(str.strip, lines))))
        tail = last[:-1].strip()[:1]
    yield 0, len(tail)
