"""PyTorch profiler traces, CUDA or ROCm: kernels keep their times, and each collective is found once."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fabricsim.files.content import text_chunks
from fabricsim.traces.profiler.collectives import find_collectives
from fabricsim.traces.profiler.events import Events, count_kernels, read_events
from fabricsim.traces.profiler.gpu import Gpu
from fabricsim.traces.profiler.merged import split_ranks
from fabricsim.traces.recording import NoGpuWork, Recording, Supplied, listed, mapped, whole_number, whole_numbers
from fabricsim.traces.streams import MAX_STREAM_BYTES, JsonStream

_HEADER_KEYS = ("distributedInfo", "deviceProperties")
_EPOCH = "baseTimeNanoseconds"

_ACCELERATORS = {"gb200": "gb200", "b200": "b200", "h200": "h200-sxm", "h100 80gb hbm3": "h100-sxm"}
_ACCELERATORS |= {"h100 sxm": "h100-sxm", "a100-sxm": "a100-sxm", "mi300x": "mi300x"}


def _describe(recording: Recording, header: dict[str, Any], device: int, events: Events) -> None:
    job = mapped(header.get("distributedInfo"))
    recording.rank, recording.world_size = whole_number(job.get("rank")), whole_number(job.get("world_size")) or None
    for group in map(mapped, listed(job.get("pg_config"))):
        if members := whole_numbers(group.get("ranks")):
            recording.process_groups[str(group.get("pg_name"))] = members
    devices = [mapped(each) for each in listed(header.get("deviceProperties"))]
    gpu = next((each for each in devices if each.get("id") == device), devices[0] if devices else {}).get("name")
    versions = {key: value for key, value in (header | job).items() if key.endswith("_version")}
    recording.source = {
        "gpu": gpu and str(gpu),
        "accelerator": next(
            (name for word, name in _ACCELERATORS.items() if re.search(rf"\b{word}", str(gpu).lower())), None
        ),
        "software": {key.removesuffix("_version"): str(value) for key, value in versions.items()},
        "mode": "graph" if events.graph_launches else "eager",
    }


def recordings_of(
    path: Path,
    form: str,
    items: Iterable[Any],
    read_header: Callable[[], dict[str, Any]],
    supplied: Supplied,
    notes: Counter[str],
) -> list[Recording]:
    """Of each rank in a profile's events. The header and the `notes` are whole once those have been read."""
    by_pid, header = read_events(path, items, supplied.kernels, notes), read_header()
    job, recordings = mapped(header.get("distributedInfo")), []
    world_size = whole_number(job.get("world_size"))
    shares = split_ranks(path, by_pid, world_size, notes)
    by_pid.clear()
    for label, rank, events in shares:
        recording = Recording(path, form, label, notes=notes.copy())
        gpu = Gpu(recording, events)
        _describe(recording, header, gpu.device, events)
        if label:
            # A merged file keeps the header of its first rank.
            recording.rank = rank
        if not events.names:
            recording.notes["the file has no kernels; profile with ProfilerActivity.CUDA to record them"] = 1
        gpu.mark_waits()
        find_collectives(gpu, str(job.get("backend")), supplied)
        gpu.record(whole_number(header.get(_EPOCH)) or 0)
        if not recording.names:
            fix = "profile with ProfilerActivity.CUDA, `nsys -t cuda` or `rocprofv3 --kernel-trace`"
            raise NoGpuWork(f"{path}: holds no kernels or collectives; {fix}")
        recordings.append(recording)
    return recordings


def read_profiler_trace(file: JsonStream, header: dict[str, Any], key: str, supplied: Supplied) -> list[Recording]:
    spelling = re.search(r'"cat"\s*:\s*', next(text_chunks(file.path, MAX_STREAM_BYTES)))
    mark = (spelling[0] if spelling else '"cat": ') + '"kernel"'
    count_kernels(file.path, mark)

    def whole_header() -> dict[str, Any]:
        late = {name: file.top_level(name) for name in _HEADER_KEYS if name not in header}
        return {_EPOCH: file.last_number(_EPOCH)} | header | late

    items = file.items(f"{key}.item" if key else "item", (*_HEADER_KEYS, _EPOCH))
    form = "a PyTorch profile, with times in microseconds"
    return recordings_of(file.path, form, items, whole_header, supplied, Counter())
