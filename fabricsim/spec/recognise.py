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


_LEADING_REMARKS = r"\A(?:[ \t]*(?:#.*)?\n)*+[ \t]*"
_HTSIM_NODES = r"(?ims)\A(?=.*^[ \t]*nodes[ \t]+\d).*^[ \t]*"
_PEER_TOPOLOGIES = {
    "simai": _LEADING_REMARKS
    + r"(?:(?:\d+[ \t]+){5}[A-Za-z]|\d+[ \t]+\d+[ \t]+\d+[ \t]*(?:#.*)?\n[\d\s]*+(?i:\.?\d*[a-z]+))",
    "astra": r"""(?m)^(?:\{.{0,200}?|[ \t]{0,4})["']?npus_count["']?[ \t]*:""",
    "htsim": _HTSIM_NODES + r"(?:podsize|tiers)[ \t]+\d",
}
_AS_CHAKRA = "`fabricsim import` reads the Chakra traces that ASTRA-sim 2 runs"
_AS_GRAPH = "list its links as 'gpu0 switch0', one a line, and name that file in `layout: {kind: graph, file: FILE}`"
_NOT_ITS_NETWORK = "give `fabricsim convert` the file of its network"
# How a format that we do not read starts; what it is; and the way over.
_KNOWN_FORMATS = [
    (
        r"\A\s*[A-Z_]+[ \t]+model_parallel_NPU_group:",
        "a workload of SimAI, from AICB",
        "describe its model and parallel layout in a `kind: serving` workload, or time its collectives with "
        "`fabricsim collective`",
    ),
    (
        r"\A\s*(?:DATA|MODEL|MICRO|HYBRID_\w+|DLRM\w*)\b.*\n\s*\d+\s*\n\S+\s+-?\d",
        "a text workload of ASTRA-sim 1",
        f"convert it with `chakra_converter Text`: {_AS_CHAKRA}",
    ),
    (
        r'"(?:topologies-per-dim|units-count)"\s*:',
        "a network of ASTRA-sim 1",
        "copy topologies-per-dim, units-count, link-bandwidth and link-latency into a YAML file as the lists "
        "topology, npus_count, bandwidth and latency, and give that to `fabricsim convert`",
    ),
    (r'"(?:scheduling-policy|all-reduce-implementation)"\s*:', "ASTRA-sim's system file", _NOT_ITS_NETWORK),
    (r'"logical-dims"\s*:', "ASTRA-sim's logical topology", _NOT_ITS_NETWORK),
    (r"(?m)^(?:ENABLE_QCN|CC_MODE)[ \t]+\d", "ns-3's settings for SimAI or ASTRA-sim", _NOT_ITS_NETWORK),
    (
        _HTSIM_NODES + r"connections[ \t]+\d",
        "a connection matrix of htsim",
        "name it in a workload, as in {kind: traffic, file: FILE}",
    ),
    (
        r"\A\s*num_ranks[ \t]+\d",
        "a GOAL schedule, for LogGOPSim or ATLAHS",
        "give `fabricsim import` the profile that it was made from, or list its sends as flows of `kind: traffic`",
    ),
    (
        r"={5} Serving Benchmark Result ={5}",
        "what `vllm bench serve` prints",
        "run it with --save-result --save-detailed, and give that JSON to `fabricsim validate`",
    ),
    (
        r"(?m)^# OSU .* Test",
        "the output of an OSU micro-benchmark",
        "give `fabricsim validate` its sizes and latencies as CSV, with the columns op, ranks, bytes and time_us",
    ),
    (r"(?im)^[ \t]*SwitchName=", "Slurm's topology.conf", _AS_GRAPH),
    (r"(?m)^(?:Switch|Ca)[ \t]+\d+[ \t]+\"[SH]-", "the output of ibnetdiscover", _AS_GRAPH),
    (
        r'\A\s*(?:<\?xml.*\s*)?<system version="',
        "NCCL's topology of one server",
        "start from the preset for that server, such as hgx-h100 (`fabricsim list topology`)",
    ),
]


def _start(path: Path, pieces: int) -> str:
    try:
        return "".join(islice(text_chunks(path, 2**62), pieces)) if is_file(path) else ""
    except InputError:
        return ""


def _first_lines(path: Path) -> str:
    return _start(path, 1).replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ")


def peer_topology(path: Path) -> str | None:
    """The reader in `spec/peers/` for this file, if any."""
    start = _first_lines(path)
    return next((name for name, pattern in _PEER_TOPOLOGIES.items() if re.search(pattern, start)), None)


def known_format(path: Path) -> tuple[str, str] | None:
    """What a file is and the way over, if it has another tool's format that is no topology or workload of ours."""
    start = _first_lines(path)
    return next(((name, way) for pattern, name, way in _KNOWN_FORMATS if re.search(pattern, start)), None)


def refuse_known_format(path: Path) -> None:
    if known := known_format(path):
        raise InputError(f"{path}: this is {known[0]}, which is not read here; {known[1]}") from None


def recognise(path: Path) -> str | None:
    """A `trace`, `calibration`, `model` config or `result`; a `profile`, which needs importing; or else None."""
    if is_folder(path):
        found = (kind for name, kind in (("result.json", "result"), ("config.json", "model")) if is_file(path / name))
        return next(found, "profile" if any(path.glob("*.et")) or any(path.glob("*.json.gz")) else None)
    if not is_file(path):
        return None
    if {".et", ".sqlite", ".nsys-rep"}.intersection(path.suffixes):
        return "profile"
    start = _start(path, 16)
    if start.lstrip().startswith("{"):
        for kind, keys in _KEYS.items():
            if re.search(rf'"({keys})"\s*:', start):
                return kind
    # Its own reader says best what is wrong with a damaged one.
    return "trace" if path.name.lower().endswith((".trace.json", ".json.gz")) else None
