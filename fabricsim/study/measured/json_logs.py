"""The JSON that nccl-tests writes with -J."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from fabricsim.files.columns import Account
from fabricsim.files.json_files import json_objects, parse_record
from fabricsim.spec.errors import InputError
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.study.measured.logs import MAX_RUNS
from fabricsim.study.measured.runs import TYPE_BYTES, Device, Rate, Run, row_of, series_of
from fabricsim.study.measured.series import Hints, Series

_FIX = "give the whole file that nccl-tests wrote with -J"
# It writes six decimals, but a copy may have been rounded as its text is.
_ROUNDING = 0.00501
_Count = Annotated[int, Field(ge=0, lt=2**64)]


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Figures(_Part):
    time: float | None = None
    cpu_time: float | None = None
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _Result(_Part):
    size: _Count
    count: _Count
    type: str
    redop: str | None = None
    root: int = -1
    out_of_place: _Figures | None = None
    in_place: _Figures | None = None


class _Device(_Part):
    rank: int = Field(ge=0, le=10**6)
    group: int = 0
    hostname: str
    device_info: str = ""


class _Config(_Part):
    nthreads: int = Field(default=1, ge=1, le=64)
    ngpus: int = Field(default=1, ge=1, le=128)
    aggregated_iterations: int = 1
    blocking_collectives: bool = False
    devices: list[_Device] = Field(default=[], max_length=MAX_GPUS)


class _Report(_Part):
    args: list[str] = []
    env: list[str] = []
    config: _Config = _Config()
    results: list[_Result]


def _run(place: str, line: int, record: dict[str, Any]) -> Run:
    report = parse_record(_Report, place, record, _FIX)
    program, config = PurePosixPath(report.args[0]).name if report.args else "", report.config
    # A program that was renamed says nothing of its operation.
    run = Run(line, program if "_perf" in program else "")
    run.note_options(config.aggregated_iterations, config.blocking_collectives)
    for variable in report.env:
        run.note_environment(variable)
    listed = {each.rank: Device(each.group, each.hostname, each.device_info.strip()) for each in config.devices}
    # Only the first GPU of each process is listed.
    each_gpus = config.nthreads * config.ngpus
    for rank in (rank for rank in listed if rank % each_gpus == 0):
        run.devices |= dict.fromkeys(range(rank, rank + each_gpus), listed[rank])
    run.devices |= listed
    if not any(result.out_of_place for result in report.results):
        run.timed = "in-place"
    for result in report.results:
        figures = result.in_place if run.timed == "in-place" else result.out_of_place
        run.times_host |= bool(figures and figures.cpu_time is not None)
        if not figures or figures.time is None:
            run.leave_out(result.size, f"it has no {run.timed} time")
        elif result.type not in TYPE_BYTES:
            run.leave_out(result.size, f"the type '{result.type[:40]}' is not known")
        else:
            rates = Rate(figures.alg_bw, _ROUNDING), Rate(figures.bus_bw, _ROUNDING)
            run.add(row_of(result.size, result.count, result.type, result.redop, result.root, figures.time, *rates))
            run.wrong += [result.size] if figures.nwrong else []
    return run


def read_json_log(path: Path, text: str, hints: Hints, account: Account) -> list[Series]:
    runs = []
    for line, record in json_objects(path, text, _FIX):
        if "results" not in record:
            known = "nccl-tests' -J or `vllm bench serve --save-result`"
            raise InputError(f"{path}:{line}: this JSON is not that of {known}; save the measurements as CSV")
        runs.append(_run(f"{path}:{line}", line, record))
        if len(runs) > MAX_RUNS:
            raise InputError(f"{path}: holds more than the limit of {MAX_RUNS:,} tests; give a part of it")
    return series_of(str(path), runs, hints, account)
