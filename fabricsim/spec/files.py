"""Reading text as people save it, and writing so that a reader never sees half a file."""

import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_cache_path

from fabricsim.spec.content import chunks, count_lines, count_word, encoding_of, holds_more, text_chunks
from fabricsim.spec.errors import InputError
from fabricsim.spec.presets import home_expanded, is_file, is_folder

_FIRST_JSON_KEY = re.compile(r'[\s\[]*\{\s*("[^"]+")')


def read_text(path: Path, limit_bytes: int, max_rows: int | None = None) -> str:
    """The text of a plain or gzipped file with plain newlines, from UTF-8, UTF-16, UTF-32 or Windows-1252.

    `max_rows` limits the lines under a header, or the objects of a JSON list, before any is parsed.
    """
    if max_rows is not None and is_file(path) and _has_more_rows(path, limit_bytes, max_rows):
        raise InputError(f"{path}: holds more than the limit of {max_rows:,} rows; give a part of it")
    raw = b"".join(chunks(path, limit_bytes))
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _has_more_rows(path: Path, limit_bytes: int, most: int) -> bool:
    if first_key := _FIRST_JSON_KEY.match(next(text_chunks(path, limit_bytes), "")):
        return holds_more(path, most, count_word(path, limit_bytes, first_key[1]))
    return holds_more(path, most + 1, count_lines(path, limit_bytes))


def check_format(label: object, found: object, readable: int) -> None:
    if str(found) not in (str(readable), f"{readable}.0"):
        is_newer = re.fullmatch(r"[1-9]\d*(\.\d+)?", str(found))
        fix = "upgrade fabricsim" if is_newer else f"write {readable}"
        raise InputError(f"{label}: format: this release reads format {readable}, not {str(found)[:40]}; {fix}")


def write_atomically(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    content = content.encode() if isinstance(content, str) else content
    scratch = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}); choose another place") from None


def check_writable(folder: Path) -> None:
    """Fail now rather than after a long run."""
    probe = folder / f".fabricsim-{uuid.uuid4().hex}"
    try:
        write_atomically(probe, "")
    except InputError:
        raise InputError(f"{folder}: not a folder that can be written; choose another place") from None
    probe.unlink()


def check_output(name: str | Path) -> Path:
    """The file that a long piece of work will write, refused now if it could not be written then."""
    path = home_expanded(name)
    if is_folder(path):
        raise InputError(f"{path}: is a folder; name a file to write")
    check_writable(path.parent)
    return path


def cache_folder() -> Path:
    return Path(os.environ.get("FABRICSIM_CACHE") or user_cache_path("fabricsim"))
