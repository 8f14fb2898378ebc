"""What a file is, from how it starts, so that a command can take it or say what does."""

import re
from itertools import islice
from pathlib import Path

from fabricsim.files.content import text_chunks
from fabricsim.files.paths import is_file, is_folder
from fabricsim.spec.errors import InputError

NEEDS_IMPORT = "this is a profiler or Chakra trace; convert it with `fabricsim import FILE -o TRACE`"

# The first kind with a key that the file has.
_KEYS = {
    "trace": "programs",
    "profile": "traceEvents|workload_graph|rocprofiler-sdk-tool",
    "calibration": "measurements|datasheet",
    "model": "num_hidden_layers|num_attention_heads",
    "result": "breakdown_s|runs|points|rows|shares|probes|designs|inputs|predictions|serving_groups|copy_time_s",
}


def recognise(path: Path) -> str | None:
    """A `trace`, `calibration`, `model` config or `result`; a `profile`, which needs importing; or else None."""
    if is_folder(path):
        found = (kind for name, kind in (("result.json", "result"), ("config.json", "model")) if is_file(path / name))
        return next(found, "profile" if any(path.glob("*.et")) or any(path.glob("*.json.gz")) else None)
    if not is_file(path):
        return None
    if {".et", ".sqlite", ".nsys-rep"}.intersection(path.suffixes):
        return "profile"
    try:
        start = "".join(islice(text_chunks(path, 2**62), 16))
    except InputError:
        start = ""
    if start.lstrip().startswith("{"):
        for kind, keys in _KEYS.items():
            if re.search(rf'"({keys})"\s*:', start):
                return kind
    # Its own reader says best what is wrong with a damaged one.
    return "trace" if path.name.lower().endswith((".trace.json", ".json.gz")) else None
