"""Importing and exporting traces."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from fabricsim.api.views import View
from fabricsim.files.paths import home_expanded, is_file
from fabricsim.files.writing import check_output
from fabricsim.report.tables import Table
from fabricsim.results.header import header, stored_fields
from fabricsim.spec.base import validate
from fabricsim.spec.document import Document
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.resolve import Source
from fabricsim.spec.scenario import load_workload, trace_name
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.spec.units import PS_PER_S, format_bytes, format_time, parse_bytes
from fabricsim.spec.workload import Replay
from fabricsim.traces.chakra.export import Exported, export_chakra
from fabricsim.traces.files import load_trace
from fabricsim.traces.format import MAX_BYTES, CollectiveName, Experts
from fabricsim.traces.importing import Imported, import_files, number_order
from fabricsim.traces.recording import DTYPE_BYTES, Supplied, dtype_named

if TYPE_CHECKING:
    import plotly.graph_objects as go

_SIZED_OPS = (*get_args(CollectiveName), "send", "recv")


def _time(time_s: float) -> str:
    return format_time(time_s * PS_PER_S, 4)


class ImportedTrace(Imported, View):
    """What `import_trace` found and assumed. `workload` replays it."""

    @property
    def workload(self) -> dict[str, str]:
        return {"kind": "replay", "name": trace_name(self.path), "trace": str(self.path.resolve())}

    def to_dict(self) -> dict[str, Any]:
        found = {key: value for key, value in vars(self).items() if key != "path"}
        return header("import") | {"trace": str(self.path)} | found

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(Path(data["trace"]), **stored_fields(cls, data, skip=("path",)))

    def figures(self) -> "list[go.Figure]":
        import plotly.graph_objects as go

        times_s = {"kernels": self.kernel_time_s, "copies": self.copy_time_s}
        for each in self.collectives:
            times_s[each["op"]] = times_s.get(each["op"], 0) + each["recorded_time_s"]
        bars = go.Bar(x=[time_s * 1e3 for time_s in times_s.values()], y=list(times_s), orientation="h")
        return [go.Figure(bars).update_layout(xaxis_title="recorded time (ms)", template="plotly_white")]

    def _title(self) -> str:
        return str(self.path)

    def _summary(self) -> tuple[list[Table], list[str]]:
        rows = [["kernels", f"{self.kernels:,}", "", "", _time(self.kernel_time_s)]]
        if self.copies:
            rows.append(["copies", f"{self.copies:,}", "", "", _time(self.copy_time_s)])
        alike = defaultdict(list)
        for each in self.collectives:
            alike[each["op"], each["ranks"]].append(each)
        for (op, ranks), found in alike.items():
            sizes = sorted(each["bytes"] for each in found)
            size = " to ".join(dict.fromkeys(format_bytes(each, 4) for each in (sizes[0], sizes[-1])))
            if op in ("dispatch", "combine"):
                size += " a token"
            rows.append([op, f"{len(found):,}", str(ranks), size, _time(sum(e["recorded_time_s"] for e in found))])
        if self.recorded_time_s is not None:
            rows.append(["first op to last", "", "", "", _time(self.recorded_time_s)])
        title = f"{self.path}: {self.ranks} rank{'s' if self.ranks > 1 else ''}"
        if self.gpu:
            title += f" of {self.gpu}"
        return [Table(title, ["lowest rank", "count", "ranks", "size", "recorded time"], rows)], self.warnings


def _paths(files: str | Path | Iterable[str | Path]) -> list[Path]:
    """The files named, with `*` expanded, which neither Python nor a Windows shell does."""
    paths: list[Path] = []
    for path in map(home_expanded, [files] if isinstance(files, str | os.PathLike) else files):
        is_pattern = "*" in path.name and not is_file(path)
        matches = path.parent.glob(re.sub(r"\*+", "*", path.name)) if is_pattern else ()
        paths += sorted(matches, key=number_order) or [path]
    if not paths:
        raise InputError("nothing to import; give a file or a folder")
    return paths


def _sizes(size: str | Mapping[str, str] | None) -> dict[str | None, int]:
    given: Mapping[Any, Any] = size if isinstance(size, Mapping) else {} if size is None else {None: size}
    sizes_bytes = {}
    for op, text in given.items():
        if op is not None and (op := str(op).lower().replace("-", "_")) not in _SIZED_OPS:
            raise InputError(f"--size: '{op}' is not an operation; {suggest(op, _SIZED_OPS)}")
        try:
            sizes_bytes[op] = parse_bytes(text)
        except ValueError as error:
            raise InputError(f"--size: {error}") from None
        if sizes_bytes[op] > MAX_BYTES:
            raise InputError(f"--size: '{text}' passes the limit of {format_bytes(MAX_BYTES)}")
    return sizes_bytes


def _experts(experts: Sequence[int | str] | None) -> Experts | None:
    if experts is None:
        return None
    experts = experts.split(",") if isinstance(experts, str) else experts
    if len(experts) not in (3, 5):
        raise InputError(
            "--experts: give tokens per rank, experts per token and experts in all, as in 4096,8,256; "
            "add the groups and how many a token may use if routing is limited, as in 4096,8,256,8,4"
        )
    values = dict(zip(("tokens", "top_k", "count", "groups", "top_groups"), experts, strict=False))
    return validate(Experts, Document("--experts", values | {"token_bytes": 0}))


def import_trace(
    files: str | Path | Iterable[str | Path],
    output: str | Path,
    *,
    dtype: str | None = None,
    size: str | Mapping[str, str] | None = None,
    ranks: int | None = None,
    group_size: int | None = None,
    experts: Sequence[int | str] | None = None,
    host_gaps: bool = True,
) -> ImportedTrace:
    """Convert PyTorch profiler or Chakra traces (files or folders, a file per rank) to one trace at `output`.

    The options supply what the files do not record: `size` is one size, or sizes by operation;
    `experts` is tokens per rank, experts per token and experts in all, and optionally the groups of experts and how
    many a token may use. Raises InputError.
    """
    paths = _paths(files)
    if dtype is not None and dtype_named(str(dtype)) is None:
        raise InputError(f"--dtype: '{dtype}' is not a choice; {suggest(dtype, DTYPE_BYTES)}")
    for option, count in (("--ranks", ranks), ("--group-size", group_size)):
        if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_GPUS):
            raise InputError(f"{option}: {count!r} is out of range; give 1 to {MAX_GPUS}")
    supplied = Supplied(dtype and dtype_named(str(dtype)), _sizes(size), ranks, group_size, _experts(experts))
    return ImportedTrace(**vars(import_files(paths, check_output(output, "trace"), supplied, host_gaps)))


def export_trace(trace: Source, folder: str | Path, *, encoding: str = "et") -> Exported:
    """Write a trace, or a replay workload's, as Chakra files `NAME.RANK.et` (or `.json`). Raises InputError."""
    if isinstance(trace, str | Path) and Path(trace).suffix.lower() in (".json", ".gz"):
        path = home_expanded(trace)
    else:
        workload, document = load_workload(trace)
        if not isinstance(workload, Replay):
            raise document.error("kind", f"a {workload.kind} workload has no trace; give a replay or a trace file")
        path = workload.trace
    return export_chakra(load_trace(path), home_expanded(folder), trace_name(path), encoding)
