"""Traces that we know and do not read, each with the way to one that we do."""

import re
from pathlib import Path

from fabricsim.spec.recognise import known_format

_NSYS = "convert it with `nsys export -t sqlite FILE.nsys-rep`, and import the .sqlite"
_ROCPROF = "profile with `rocprofv3 --kernel-trace --hip-trace --output-format json`"
_UNPACK = "unpack it, and import what it holds"

# What it is, its suffixes, a pattern for its first bytes, and the way on.
_FORMATS = (
    ("an Nsight Systems report", ".nsys-rep .qdrep", rb"NVIDIA Tegra Profiler Report", _NSYS),
    ("an Nsight Systems raw stream", ".qdstrm", b"", f"make a report of it with QdstrmImporter, then {_NSYS}"),
    ("an Nsight Compute report", ".ncu-rep", rb"NVR\0", f"it has no timeline, so profile with `nsys`, then {_NSYS}"),
    ("an nvprof profile", ".nvvp .nvprof", b"", f"profile with `nsys`, then {_NSYS}"),
    ("a table from `nsys stats`", "", rb"(?s).{0,2000}(Start|Total Time) \(ns\)", _NSYS),
    ("Nsight Systems' JSON export", "", rb'(?s)\s*\{.*"(CudaEvent|NvtxEvent|TraceProcessEvent)"', _NSYS),
    ("an Arrow, Parquet or HDF5 file", "", rb"ARROW1|PAR1|\x89HDF", f"if it is from Nsight Systems, {_NSYS}"),
    ("a table from rocprof", "", rb"[^\n{]*Kernel_?Name", _ROCPROF),
    ("an OTF2 trace", ".otf2", b"", _ROCPROF),
    (
        "a Perfetto trace",
        ".pftrace .perfetto-trace .perfetto",
        b"",
        f"give the profiler's own JSON; on ROCm, {_ROCPROF}",
    ),
    ("an XLA profile", ".xplane.pb", b"", f"profile the job with `nsys`, then {_NSYS}"),
    (
        "a pickle, such as a memory snapshot",
        ".pickle .pkl",
        b"",
        "give the profiler's JSON, from `export_chrome_trace`",
    ),
    ("an archive", "", rb"(?s)PK\x03\x04|.{257}ustar", _UNPACK),
    ("compressed, and not with gzip", "", rb"\x28\xb5\x2f\xfd|BZh\d|\xfd7zXZ", _UNPACK),
    ("a gzipped database", "", rb"SQLite format 3", _UNPACK),
)


def foreign_format(path: Path, start: bytes) -> str | None:
    """What a file that no reader takes is, and what to do. `start` is its content's."""
    for what, suffixes, pattern, way in _FORMATS:
        if path.name.lower().endswith(tuple(suffixes.split())) or (pattern and re.match(pattern, start)):
            return f"{what}, which is not read; {way}"
    known = known_format(path)
    return known and f"{known[0]}, which is not read; {known[1]}"
