"""Packet runs kept on disk, each in a file named after everything that decides it."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np

from fabricsim.files.paths import is_file
from fabricsim.files.writing import cache_folder, write_atomically
from fabricsim.spec.errors import InputError
from fabricsim.topology.plane import Floats

_PACKAGE = Path(__file__).resolve().parents[2]
_DECIDING_MODULES: tuple[str, ...] = (
    "link_groups",
    "microbenchmark",
    "shortening",
    "single_plane",
    "loss",
    "transients",
)
_DECIDING_MODULES += ("contention/episode", "contention/overlaps")
# Plans and topologies enter a key as arrays, so the code that builds them is not listed.
_DECIDING_CODE = (
    "packet/**/*.py",
    "topology/routes.py",
    "topology/wiring.py",
    "spec/framing.py",
    "spec/units.py",
    "collectives/plan.py",
    "network/lowering.py",
    "network/cost.py",
    "network/flows.py",
    "network/planes.py",
    *(f"network/fast/{name}.py" for name in _DECIDING_MODULES),
)
_CHECKSUM_BYTES = 32
_DAY_S = 86_400
_KEPT_DAYS = 30
# The folder may be one of the user's own, so only names that are made here are ever deleted.
_ENTRIES = "[0-9a-f]" * 12 + "/" + "[0-9a-f]" * 32


@functools.cache
def code_version(patterns: tuple[str, ...] = _DECIDING_CODE) -> str:
    """Of the package's files that match, and of numpy, whose random numbers may change between releases."""
    sources = [path.read_bytes() for pattern in patterns for path in sorted(_PACKAGE.glob(pattern))]
    return digest(np.__version__, sources)


def _contents(part: object) -> Iterator[bytes]:
    if isinstance(part, bytes):
        yield part
    elif isinstance(part, np.ndarray):
        yield part.tobytes()
    elif isinstance(part, tuple | list):
        yield b"%d" % len(part)
        for item in part:
            yield from _contents(item)
    elif is_dataclass(part):
        yield from _contents([getattr(part, field.name) for field in fields(part)])
    else:
        yield repr(part).encode()


def digest(*parts: object) -> str:
    """Arrays, sequences and dataclasses count by their contents, and anything else by its `repr`."""
    found = hashlib.sha256()
    for content in _contents(parts):
        found.update(len(content).to_bytes(8, "little"))
        found.update(content)
    return found.hexdigest()[:32]


def _prune(folder: Path) -> None:
    """Delete entries that have long been unused, at most once a day. The folder's own time says when."""
    now_s = time.time()
    if folder.stat().st_mtime > now_s - _DAY_S:
        return
    os.utime(folder)
    for path in list(folder.glob(_ENTRIES)):
        status = path.stat()
        if max(status.st_atime, status.st_mtime) < now_s - _KEPT_DAYS * _DAY_S:
            path.unlink()


def _path(key: str) -> Path:
    return Path(os.environ.get("FABRICSIM_FAST_CACHE") or cache_folder() / "fast", code_version()[:12], key)


def is_cached(key: str) -> bool:
    return is_file(_path(key))


def cached(key: str, compute: Callable[[], Floats]) -> Floats:
    """A damaged entry is computed again, and a folder that cannot be written only costs time."""
    path = _path(key)

    def checksum(content: bytes) -> bytes:
        return hashlib.sha256(key.encode() + content).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == checksum(stored[_CHECKSUM_BYTES:]):
            return np.frombuffer(stored, "<f8", offset=_CHECKSUM_BYTES)
    values = compute().astype("<f8")
    with contextlib.suppress(OSError):
        _prune(path.parents[1])
    with contextlib.suppress(InputError):
        write_atomically(path, checksum(values.tobytes()) + values.tobytes())
    return values
