"""Inputs as they were when first read, so that a file that is edited meanwhile cannot split a study in two."""

import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from fabricsim.files.paths import is_file
from fabricsim.spec.errors import InputError

# No file that a study reads may be larger, so its reader refuses it without a copy.
_LARGEST_BYTES = 2**30


@dataclass(frozen=True)
class Copies:
    folder: Path
    # By the absolute path of the original.
    paths: dict[Path, Path] = field(default_factory=dict)


_COPIES = ContextVar[Copies | None]("copies", default=None)
_DOOMED = ContextVar[frozenset[Path]]("doomed", default=frozenset())


def held(path: Path) -> Path:
    """The file to open in place of `path`: itself, unless inputs are being held."""
    if _DOOMED.get() and is_file(path) and path.resolve() in _DOOMED.get():
        raise InputError(
            f"{path}: is an input, and saving to --out would replace it; copy it elsewhere, or change --out"
        )
    if (copies := _COPIES.get()) is None:
        return path
    if (original := path.absolute()) not in copies.paths:
        if not is_file(path) or path.stat().st_size > _LARGEST_BYTES:
            return path
        try:
            copies.paths[original] = Path(shutil.copy2(path, copies.folder / uuid.uuid4().hex))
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
