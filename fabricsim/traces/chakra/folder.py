"""The folder of an export: an earlier export of the same name goes whole, and nobody else's file is touched."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fabricsim.files.ownership import is_free, is_ours, not_ours
from fabricsim.files.paths import is_file
from fabricsim.files.writing import replace_together

_Named = tuple[str, bytes | Iterator[bytes]]

_RANK_FILE = re.compile(r"(.*)\.\d+\.(et|json)", re.DOTALL)
_GROUPS = re.compile(rb'\{("\d+": \[[\d, ]+\](, )?)+\}\n')


def write_export(folder: Path, name: str, contents: Iterable[_Named], groups: Path) -> list[Path]:
    matches = ((path, _RANK_FILE.fullmatch(path.name)) for path in folder.glob("*"))
    earlier = {path: match for path, match in matches if match and is_ours(path, "export")}
    written: list[Path] = []
    has_own_groups = bool(earlier and is_file(groups) and _GROUPS.fullmatch(groups.read_bytes()))

    def checked() -> Iterator[_Named]:
        for file, content in contents:
            path = folder / file
            if not (path in earlier or is_free(path) or (path == groups and has_own_groups)):
                raise not_ours(path, "an export")
            written.append(path)
            yield file, content

    def old() -> Iterator[Path]:
        # The same trace in the other encoding may stay, and it needs the groups.
        same = [path for path, match in earlier.items() if match[1] == name and path.suffix == written[0].suffix]
        yield from same
        if has_own_groups and (groups in written or len(same) == len(earlier)):
            yield groups

    replace_together(folder, checked(), old())
    return written
