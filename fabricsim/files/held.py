"""Inputs as they were when first read, so that a file that is edited meanwhile cannot split a study in two."""

import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from fabricsim.files.paths import is_file, is_folder
from fabricsim.spec.errors import InputError

# No file that a study reads may be larger, so its reader refuses it without a copy.
_LARGEST_BYTES = 2**30

# When a file was last written, and its size.
Stamp = tuple[int, int] | None


@dataclass(frozen=True)
class Copies:
    folder: Path
    # By the absolute path of the original.
    paths: dict[Path, Path] = field(default_factory=dict)


_COPIES = ContextVar[Copies | None]("copies", default=None)
_DOOMED = ContextVar[frozenset[Path]]("doomed", default=frozenset())
_READ = ContextVar[dict[Path, Stamp] | None]("read", default=None)


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def json_files_in(folder: Path) -> list[Path]:
    """A folder of requests stands for these, end to end."""
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix in (".json", ".jsonl") and is_file(path))
    if not files:
        raise InputError(f"{folder}: holds no .json or .jsonl files; name one file, or a folder of sessions")
    if sum(path.stat().st_size for path in files) > _LARGEST_BYTES:
        raise InputError(f"{folder}: its files pass the limit of {_LARGEST_BYTES:,} bytes; give a part of them")
    return files


def _copy(path: Path, copy: Path) -> Path:
    """A folder becomes one file, which is what a study can digest and send to its workers."""
    if not is_folder(path):
        return Path(shutil.copy2(path, copy))
    with copy.open("wb") as joined:
        joined.writelines(each.read_bytes() + b"\n" for each in json_files_in(path))
    return copy


def would_be_replaced(path: Path) -> InputError:
    return InputError(f"{path}: is an input, and saving the result there would replace it; copy it, or save elsewhere")


def held(path: Path) -> Path:
    """The file to open in place of `path`: itself, unless inputs are being held."""
    if _DOOMED.get() and is_file(path) and path.resolve() in _DOOMED.get():
        raise would_be_replaced(path)
    if (read := _READ.get()) is not None and path not in read:
        read[path] = stamp_of(path)
    if (copies := _COPIES.get()) is None:
        return path
    if (original := path.absolute()) not in copies.paths:
        if not (is_file(path) or is_folder(path)) or path.stat().st_size > _LARGEST_BYTES:
            return path
        try:
            copies.paths[original] = _copy(path, copies.folder / uuid.uuid4().hex)
        except OSError as error:
            fix = f"check that it can be read, and that {copies.folder.parent} has room"
            raise InputError(f"{path}: cannot be copied for the study ({error.strerror}); {fix}") from None
    return copies.paths[original]


def copies_of(paths: Iterable[Path]) -> Copies | None:
    """What another process on this machine needs in order to read these files as this one does."""
    copies = _COPIES.get()
    return copies and Copies(copies.folder, {path.absolute(): held(path) for path in paths})


@contextmanager
def reading_from(copies: Copies | None) -> Iterator[None]:
    token = _COPIES.set(copies)
    try:
        yield
    finally:
        _COPIES.reset(token)


@contextmanager
def inputs_held() -> Iterator[None]:
    """Inside, each file is copied when first read, and every later read is of that copy."""
    with tempfile.TemporaryDirectory(prefix="fabricsim-") as folder, reading_from(Copies(Path(folder))):
        yield


@contextmanager
def never_reading(paths: Iterable[Path]) -> Iterator[None]:
    """Inside, files that the result will replace are refused as inputs."""
    token = _DOOMED.set(frozenset(path.resolve() for path in paths))
    try:
        yield
    finally:
        _DOOMED.reset(token)


@contextmanager
def inputs_noted() -> Iterator[dict[Path, Stamp]]:
    """The files that are read inside, as they were when first read."""
    token = _READ.set(read := dict[Path, Stamp]())
    try:
        yield read
    finally:
        _READ.reset(token)
