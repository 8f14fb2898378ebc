"""Whether fabricsim wrote a file, and so may replace it. Every release's files must stay recognisable."""

import hashlib
import os
import re
import zlib
from pathlib import Path
from typing import Literal

from fabricsim.files.paths import is_file
from fabricsim.spec.errors import InputError

Output = Literal["trace", "calibration", "library", "topology", "page", "schema", "export", "timeline"]

_START_BYTES, _MOST_YAML_BYTES = 2**12, 2**21
# How each writer starts its file, down to the spaces: another program's file of the same format differs in those.
_STARTS: dict[Output, bytes] = {
    "trace": rb'\{\n "format": \d+,\n "ranks": (?s:.*)(: [{\[]"|\n +\{"kind": )',
    "calibration": rb'\{\n "format": \d+,\n "gpu": .*\n "datasheet": \{"',
    "library": rb"# .*, calibrated\. Use it with --library",
    "topology": rb"# Converted by fabricsim ",
    "page": rb'<!doctype html>\n(?s:.*)href="data:,">\n<title>(?s:.*)</title>\n<style>\n  body \{ font: 15px/1\.45 ',
    "schema": rb'\{\n "\$schema": .*\n "title": "fabricsim ',
    "export": rb'(?s:.{1,2}\n\x050\.0\.4\x12.\n\x05ngpus|\{"ngpus": \d+, .*"workload_graph": \[(\]|\n\{"Id": 0, ))',
    "timeline": rb'\{"traceEvents":\[\{"ph":"M","name":"process_name","pid":1,"args":',
}
# The last line of the files that people are meant to edit. The first release's have none.
_SEAL = b"# fabricsim replaces this file only until it is edited: "


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16].encode()


def sealed(text: str) -> str:
    return f"{text}{(_SEAL + _digest(text.encode())).decode()}\n"


def _is_edited(content: bytes, kind: Output) -> bool:
    body, seal, rest = content.rpartition(_SEAL)
    return rest.strip() != _digest(body) if seal else kind != "library"


def is_ours(path: Path, kind: Output) -> bool:
    if not is_file(path):
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
            if kind in ("library", "topology") and _is_edited(start + file.read(_MOST_YAML_BYTES), kind):
                return False
        if path.suffix.lower() == ".gz" and kind == "trace":
            start = zlib.decompressobj(wbits=31).decompress(start, _START_BYTES)
    except (OSError, zlib.error):
        return False
    # Git may have given it Windows' line ends.
    return bool(re.match(_STARTS[kind], start) or re.match(_STARTS[kind], start.replace(b"\r\n", b"\n")))


def is_free(path: Path) -> bool:
    """An empty file holds nothing to lose, and is what `mktemp` and a shell's `>` leave."""
    return not os.path.lexists(path) or (is_file(path) and not path.stat().st_size)


def not_ours(path: Path, what: str) -> InputError:
    return InputError(
        f"{path}: exists, and is not {what} as fabricsim wrote it, so it is not replaced; move it, or write elsewhere"
    )


def check_replaceable(path: Path, kind: Output) -> None:
    if not is_free(path) and not is_ours(path, kind):
        raise not_ours(path, "an export" if kind == "export" else f"a {kind}")
