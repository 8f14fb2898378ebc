"""rocprof's JSON, as the events of a profiler trace. Its times are nanoseconds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fabricsim.spec.errors import InputError
from fabricsim.traces.profiler.events import count_kernels, event_of
from fabricsim.traces.profiler.reader import recordings_of
from fabricsim.traces.recording import Recording, Supplied, listed, mapped, whole_number
from fabricsim.traces.streams import ROCPROF_KEY, JsonStream

MAX_SYMBOLS = 2_000_000

_SYMBOLS, _AGENTS, _KINDS = "kernel_symbols", "agents", "strings.buffer_records"
_KERNELS, _COPIES, _CALLS = (f"buffer_records.{name}" for name in ("kernel_dispatch", "memory_copy", "hip_api"))
_CPU_AGENT = 1


def _handle(value: Any) -> int | None:
    return whole_number(value.get("handle") if isinstance(value, dict) else value, 2**64)


class _Results:
    """What rocprofv3 writes: for each process, lists of records that name kernels, GPUs and calls by number."""

    def __init__(self, file: JsonStream) -> None:
        self._file = file
        self._names: dict[tuple[int, int | None], str] = {}
        self._calls: dict[int, list[list[Any]]] = defaultdict(list)
        self._devices: dict[int | None, int] = {}
        self._gpus: dict[int | None, dict[str, Any]] = {}
        self._streams: dict[tuple[int | None, int | None], int] = {}
        for number, (process, key, record) in enumerate(self._records(_SYMBOLS, _AGENTS, _KINDS)):
            if number > MAX_SYMBOLS:
                raise InputError(f"{file.path}: holds more than the limit of {MAX_SYMBOLS:,} names; check the file")
            if key == _SYMBOLS:
                name = record.get("formatted_kernel_name") or record.get("demangled_kernel_name")
                if name := name or record.get("kernel_name"):
                    self._names[process, whole_number(record.get("kernel_id"))] = str(name)[:1000]
            elif key == _KINDS:
                self._calls[process].append(listed(record.get("operations")))
            elif whole_number(record.get("type")) != _CPU_AGENT:
                agent = _handle(record.get("id"))
                self._gpus[agent] = {"id": self._device(agent), "name": record.get("product_name")}

    def _device(self, agent: int | None) -> int:
        return self._devices.setdefault(agent, len(self._devices))

    def _records(self, *keys: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
        """The processes are a list, or one stands alone."""
        roots = (ROCPROF_KEY, f"{ROCPROF_KEY}.item")
        prefixes = {f"{root}.{key}.item": key for root in roots for key in keys}
        for process, prefix, record in self._file.picked(prefixes, counted=roots[1]):
            yield process, prefixes[prefix], mapped(record)

    def header(self) -> dict[str, Any]:
        return {"deviceProperties": list(self._gpus.values())}

    def _call_name(self, process: int, record: dict[str, Any]) -> str:
        kind, operation = (whole_number(record.get(key)) or 0 for key in ("kind", "operation"))
        names = self._calls[process][kind] if kind < len(self._calls[process]) else []
        return str(names[operation]) if operation < len(names) else ""

    def events(self) -> Iterator[dict[str, Any]]:
        path = self._file.path
        for process, key, record in self._records(_KERNELS, _COPIES, _CALLS):
            event = event_of(path, key, record.get("start_timestamp"), record.get("end_timestamp"))
            label, correlation = f"[process {process}]", record.get("correlation_id")
            args = {"correlation": correlation.get("internal") if isinstance(correlation, dict) else correlation}
            if key == _CALLS:
                call = {"cat": "hip_runtime", "name": self._call_name(process, record), "tid": record.get("thread_id")}
                yield event | call | {"pid": label, "args": args}
                continue
            dispatch = mapped(record.get("dispatch_info"))
            if key == _KERNELS:
                agent, name = _handle(dispatch.get("agent_id")), (process, whole_number(dispatch.get("kernel_id")))
                if name not in self._names:
                    raise InputError(f"{path}: {key}: kernel {name[1]} is not in {_SYMBOLS}; record it again")
                event |= {"cat": "kernel", "name": self._names[name]}
            else:
                ends = [_handle(record.get(end)) for end in ("src_agent_id", "dst_agent_id")]
                gpus = [end for end in ends if end in self._gpus]
                agent = (gpus or ends)[0]
                event |= {"cat": "gpu_memcpy", "name": "Memcpy PtoP" if len(set(gpus)) == 2 else "Memcpy"}
            # Older versions record only the hardware's queue.
            stream = _handle(record.get("stream_id"))
            lane = (stream, _handle(dispatch.get("queue_id")) if stream is None else None)
            args |= {"device": self._device(agent), "stream": self._streams.setdefault(lane, len(self._streams))}
            yield event | {"pid": f"{label} {args['device']}", "args": args}


def read_rocprofv3(file: JsonStream, supplied: Supplied) -> list[Recording]:
    count_kernels(file.path, '"dispatch_info"')
    results, form = _Results(file), "rocprofv3's results, with times in nanoseconds"
    return recordings_of(file.path, form, results.events(), results.header, supplied, Counter())


def _first_version_events(file: JsonStream, notes: Counter[str]) -> Iterator[dict[str, Any]]:
    """A Chrome trace without categories. HIP's record of an op has `dev-id`, and HSA's of a kernel `KernelName`."""
    source = None
    for item in map(mapped, file.items("traceEvents.item")):
        args = mapped(item.get("args"))
        name, key = str(args.get("KernelName", item.get("name"))), "dev-id" if "dev-id" in args else "gpu-id"
        if item.get("ph") != "X":
            continue
        if not args.keys() & {"dev-id", "KernelName"} or name.startswith(("Marker", "<barrier")):
            notes["rocprof's host calls, markers and HSA copies are not used, so waits are inferred from timing"] = 1
        elif key != (source := source or key):
            notes["both HIP and HSA record the kernels, so only the first of the two records is used"] = 1
        else:
            copies = name.startswith(("Copy", "FillBuffer")) and key == "dev-id"
            place = {"device": args.get(key), "stream": args.get("queue-id", item.get("tid"))}
            event = event_of(file.path, name[:40], args.get("BeginNs"), args.get("EndNs"))
            yield event | {"cat": "memcpy" if copies else "kernel", "name": name, "pid": args.get(key), "args": place}


def read_rocprof(file: JsonStream, supplied: Supplied) -> list[Recording]:
    count_kernels(file.path, '"queue-id"')
    notes, form = Counter[str](), "rocprof's results, with times in nanoseconds"
    return recordings_of(file.path, form, _first_version_events(file, notes), dict, supplied, notes)
