"""Finding the files that ship with the package by name."""

from functools import cache
from pathlib import Path

from fabricsim.files.paths import home_expanded, is_file, is_folder
from fabricsim.spec.errors import suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the presets inside the package; a checkout keeps them beside it.
ROOT = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent

FOLDERS = {
    "topology": "topologies",
    "workload": "workloads",
    "network": "topologies/networks",
    "framing": "topologies/framings",
    "accelerator": "topologies/accelerators",
    "library": "workloads/libraries",
    "model": "workloads/models",
    "engine": "workloads/engines",
    "calibration": "workloads/calibrations",
}
_SUFFIXES = {"calibration": ".json"}


@cache
def _listed(kind: str) -> list[str]:
    return sorted(path.stem for path in (ROOT / FOLDERS[kind]).glob("*" + _SUFFIXES.get(kind, ".yaml")))


def preset_names(kind: str) -> list[str]:
    return _listed(kind).copy()


def preset_path(kind: str, name: str) -> Path:
    return ROOT / FOLDERS[kind] / (name + _SUFFIXES.get(kind, ".yaml"))


def find(kind: str, name: str | Path, beside: Path | None = None) -> Path:
    """The file that `name` means: a path (relative to `beside`), or else a preset. Raises LookupError."""
    path = (beside or Path()) / home_expanded(name)
    if is_file(path):
        return path
    if kind == "model" and is_file(path / "config.json"):
        return path / "config.json"
    if str(name).lower() in preset_names(kind):
        return preset_path(kind, str(name).lower())
    other = {"topology": "workload", "workload": "topology"}.get(kind)
    if other and str(name).lower() in preset_names(other):
        raise LookupError(f"'{name}' is a {other}, where a {kind} is expected; check the order")
    if name and is_folder(path):
        raise LookupError(f"{path} is a folder; name a file, or a {kind} preset")
    if Path(name).suffix in (".yaml", ".yml", ".json") or len(Path(name).parts) > 1:
        raise LookupError(f"no such file: {path}; check the path, or name a {kind} preset")
    raise LookupError(f"no file or {kind} preset is named '{name}'; {suggest(name, preset_names(kind))}")


def label_of(path: Path) -> str:
    """How messages name a file: presets by their place in the project, so that output is the same anywhere."""
    for folder in ("topologies", "workloads"):
        if path.is_relative_to(ROOT / folder):
            return path.relative_to(ROOT).as_posix()
    return str(path)


def summary_of(path: Path) -> str:
    """A preset's first comment line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("#").strip()
