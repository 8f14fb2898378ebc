"""PyTorch profiler traces, CUDA or ROCm: kernels keep their times, and each collective is found once."""

import re
from typing import Any

from fabricsim.spec.errors import InputError
from fabricsim.traces.profiler.collectives import find_collectives
from fabricsim.traces.profiler.events import HEADER_KEYS, Events, read_events
from fabricsim.traces.profiler.gpu import Gpu
from fabricsim.traces.recording import (
    Recording,
    listed,
    mapped,
    whole_number,
    whole_numbers,
)
from fabricsim.traces.streams import JsonStream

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


def read_profiler_trace(file: JsonStream, header: dict[str, Any], key: str) -> Recording:
    events = read_events(file, f"{key}.item" if key else "item")
    header |= {name: file.top_level(name) for name in HEADER_KEYS if name not in header}
    recording = Recording(file.path)
    gpu = Gpu(recording, events)
    _describe(recording, header, gpu.device, events)
    if not events.names:
        recording.notes["the file has no kernels; profile with ProfilerActivity.CUDA to record them"] = 1
    gpu.mark_waits()
    find_collectives(gpu, str(mapped(header["distributedInfo"]).get("backend")))
    gpu.record()
    if not recording.names:
        raise InputError(f"{file.path}: holds no kernels or collectives; profile with ProfilerActivity.CUDA")
    return recording
