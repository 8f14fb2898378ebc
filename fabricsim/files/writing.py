"""Writing so that a reader never sees half a file, and the places that are written to."""

import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from fabricsim.files.ownership import Output, check_replaceable
from fabricsim.files.paths import home_expanded, is_folder
from fabricsim.spec.errors import InputError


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


def write_output(path: Path, content: str | bytes | Iterable[bytes], kind: Output) -> None:
    """For a place that the user chose: only an earlier output of this kind is replaced."""
    check_replaceable(path, kind)
    write_atomically(path, content)


def replace_together(folder: Path, new: Iterable[tuple[str, bytes | Iterable[bytes]]], old: Iterable[Path]) -> None:
    """Put the `new` files in `folder` and take the `old` away, each in its order; or on any failure change nothing."""
    stage = folder / f".{uuid.uuid4().hex}.part"
    added: dict[Path, Path] = {}
    begun: list[tuple[Path, Path]] = []
    place = folder
    try:
        stage.mkdir(parents=True)
        for name, content in new:
            place = folder / name
            added[place] = stage / f"new-{len(added)}"
            with added[place].open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
        removed = {path: stage / f"old-{number}" for number, path in enumerate(old)}
        for source, target in [*removed.items(), *((staged, path) for path, staged in added.items())]:
            place = target if source.parent == stage else source
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.replace(target)
    except BaseException as error:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.replace(source)
        shutil.rmtree(stage, ignore_errors=True)
        if isinstance(error, OSError):
            raise InputError(f"{place}: cannot be written ({error.strerror}); choose another place") from None
        raise
    shutil.rmtree(stage, ignore_errors=True)
    for inner in sorted({each for path in removed for each in path.relative_to(folder).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (folder / inner).rmdir()


def check_writable(folder: Path) -> None:
    """Fail now rather than after a long run."""
    scratch = folder / f".fabricsim-{uuid.uuid4().hex}"
    try:
        write_atomically(scratch, "")
    except InputError:
        raise InputError(f"{folder}: not a folder that can be written; choose another place") from None
    scratch.unlink()


def check_output(name: str | Path, kind: Output) -> Path:
    """The file that a long piece of work will write, refused now if it could not be written then."""
    path = home_expanded(name)
    if is_folder(path):
        raise InputError(f"{path}: is a folder; name a file to write")
    check_replaceable(path, kind)
    check_writable(path.parent)
    return path


def cache_folder() -> Path:
    return Path(os.environ.get("FABRICSIM_CACHE") or user_cache_path("fabricsim"))
