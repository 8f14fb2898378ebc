"""Questions about a path that a user typed, which may be too long or hold any character."""

from pathlib import Path


def home_expanded(name: str | Path) -> Path:
    """`~nobody` stays as it is, to be reported as a missing file."""
    try:
        return Path(name).expanduser()
    except (RuntimeError, ValueError):
        return Path(name)


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):
        return False


def is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except (OSError, ValueError):
        return False
