"""Writing so that a reader never sees half a file, and the places that are written to."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_cache_path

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


def check_writable(folder: Path) -> None:
    """Fail now rather than after a long run."""
    scratch = folder / f".fabricsim-{uuid.uuid4().hex}"
    try:
        write_atomically(scratch, "")
    except InputError:
        raise InputError(f"{folder}: not a folder that can be written; choose another place") from None
    scratch.unlink()


def check_output(name: str | Path) -> Path:
    """The file that a long piece of work will write, refused now if it could not be written then."""
    path = home_expanded(name)
    if is_folder(path):
        raise InputError(f"{path}: is a folder; name a file to write")
    check_writable(path.parent)
    return path


def cache_folder() -> Path:
    return Path(os.environ.get("FABRICSIM_CACHE") or user_cache_path("fabricsim"))
