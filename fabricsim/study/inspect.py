"""What `show` tells about a preset or file: its resolved values with their sources, and what follows from them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fabricsim.compute.calibration import load_calibration
from fabricsim.compute.model import Model, load_model
from fabricsim.compute.shard import Shard
from fabricsim.files.paths import home_expanded, is_file
from fabricsim.packet.formats import make_formats, message_wire_bytes
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.link_errors import worst_frame_loss, worst_lock_losses_per_s
from fabricsim.packet.sizing.network import Sizing
from fabricsim.results.header import header
from fabricsim.spec import presets
from fabricsim.spec.base import keys_of, validate
from fabricsim.spec.describe import flatten
from fabricsim.spec.document import Document, RangedSource, dotted, read_document
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.fabric import Endpoint
from fabricsim.spec.framing import Framing
from fabricsim.spec.mix import Mix
from fabricsim.spec.ranks import format_runs
from fabricsim.spec.recognise import peer_topology, recognise, refuse_known_format
from fabricsim.spec.resolve import MAX_EXTENDS, Source, fill_part, override, resolve
from fabricsim.spec.scenario import DEFAULT_FRAMING, Overrides, load_system, load_workload
from fabricsim.spec.schema import FILES
from fabricsim.spec.units import PS_PER_S, format_bytes, format_time
from fabricsim.spec.workload import Replay
from fabricsim.topology.parts import count_parts
from fabricsim.topology.wiring import Network, Wiring
from fabricsim.traces.files import load_trace
from fabricsim.traces.format import Collective, Kernel, Trace

PAYLOADS_BYTES = (64, 128, 256, 1024, 4096)


@dataclass(frozen=True, repr=False)
class Inspection:
    name: str
    kind: str
    # By dotted key: "value", "place" (file and line, or "default") and "source".
    values: dict[str, dict[str, str]]
    # Figures that follow from the values, with units in their keys.
    summary: dict[str, Any]
    warnings: list[str]
    wiring: Wiring | None = None

    def to_dict(self) -> dict[str, Any]:
        head = header(self.kind) | {"name": self.name}
        return head | self.summary | {"values": self.values, "warnings": self.warnings}


def _values(spec: BaseModel, document: Document) -> dict[str, dict[str, str]]:
    places = {dotted(key): place for key, place in document.places.items()}
    sources = {dotted(key): text for key, text in document.sources.items()}
    rows = {}
    for key, text in flatten(spec).items():
        parent, _, last = key.rpartition(".")
        shorthand = parent if last in ("kind", "enabled", "name") else key
        # A list has one source for all its entries.
        listed = re.split(r"\.\d+\.", key)[0] if key in places else key
        source = sources.get(key) or sources.get(shorthand) or sources.get(listed, "")
        if isinstance(source, RangedSource):
            joint = " to " if len(source.range) == 2 and text[:1].isdigit() else " or "
            source = f"{source} ({joint.join(map(str, source.range))})"
        rows[key] = {"value": text, "place": places.get(key) or places.get(shorthand, "default"), "source": source}
    return rows


def _payload_shares(framing: Framing, endpoint: Endpoint) -> dict[str, float]:
    """Of a write, with its responses."""
    store, *_, response = make_formats(framing, endpoint)
    formats = (store, response) if framing.response_bytes else (store,)
    return {str(size): size / sum(message_wire_bytes(each, size) for each in formats) for size in PAYLOADS_BYTES}


def _summarise_network(network: Network, sizing: Sizing) -> dict[str, Any]:
    plane, spec, fabric = network.plane, network.fabric, sizing.fabric
    parts = count_parts(network)
    return {
        "planes": network.planes,
        "switches": parts.switches,
        "ports_used": int(plane.degree[plane.gpus :].max(initial=0)),
        "cables": parts.cables,
        "optics": parts.optics,
        "bandwidth_per_gpu_Bps": network.gpu_bandwidth_Bps,
        "longest_path_links": len(network.longest_path),
        "idle_latency_s": network.idle_latency_ps / PS_PER_S,
        "line_rate_outstanding_bytes": sizing.line_rate_bytes,
        "virtual_channels": fabric.classes * fabric.layers,
        "packet_payload_bytes": fabric.format.payload_bytes,
        "packet_wire_bytes": fabric.format.wire_bytes,
        "frame_loss": worst_frame_loss(network, fabric.format.wire_bytes),
        "lock_losses_per_link_hour": 3600 * worst_lock_losses_per_s(network),
        "payload_share": _payload_shares(spec.framing, spec.endpoint),
    }


def _inspect_topology(source: Source, overrides: Overrides) -> Inspection:
    system = load_system(source, overrides)
    hardware, topology = Hardware(system), system.topology
    values = _values(topology, system.document)
    summary: dict[str, Any] = {"gpus": topology.gpus, "domains": topology.domains}
    for network, sizing in zip(hardware.wiring.networks, hardware.sizings, strict=True):
        summary[network.name] = _summarise_network(network, sizing)
        for key, value in sizing.defaults.items():
            text = format_time(value) if key.endswith(("timer", "timeout", "delay")) else format_bytes(value)
            values[f"{network.name}.{key}"] = {"value": text, "place": "sized from the fabric", "source": ""}
        for key, link in zip(("link", "layout.uplink"), network.links_in_use, strict=False):
            if link.length_m is not None:
                text, place = format_time(link.delay_ps), "from its length, medium and FEC"
                values[f"{network.name}.{key}.latency"] = {"value": text, "place": place, "source": ""}
    order = {part: place for place, part in enumerate(dict.fromkeys(tuple(key.split(".")[:2]) for key in values))}
    values = dict(sorted(values.items(), key=lambda row: order[tuple(row[0].split(".")[:2])]))
    caveats = [values.pop("caveat")["value"]] if topology.caveat else []
    return Inspection(topology.name, "topology", values, summary, caveats + hardware.warnings, hardware.wiring)


def _rows_of(values: dict[str, str]) -> dict[str, dict[str, str]]:
    return {key: {"value": text, "place": "", "source": ""} for key, text in values.items()}


def _inspect_calibration(source: str | Path) -> Inspection:
    calibration = load_calibration(source)
    about = calibration.model_copy(update={"measurements": (), "loads": (), "steps": (), "fits": ()})
    counts = {"shapes": len(calibration.measurements), "whole_steps": len(calibration.steps)}
    if calibration.fits:
        counts = {"shapes": sum(fit.shapes for fit in calibration.fits), "fitted_kernels": len(calibration.fits)}
    return Inspection(Path(source).stem, "calibration", _rows_of(flatten(about)), {"measured": counts}, [])


def _summarise_trace(trace: Trace) -> dict[str, Any]:
    """The counts are rank 0's."""
    program = next(program for program in trace.programs if 0 in program.ranks)
    ops = [(block.repeat, op) for block in program.blocks for op in block.ops]
    kernels = [(repeat, op) for repeat, op in ops if isinstance(op, Kernel)]
    return trace.source.model_dump(include={"gpu", "accelerator", "mode"}, exclude_none=True) | {
        "ranks": trace.ranks,
        "kernels": sum(repeat for repeat, _ in kernels),
        "kernel_time_s": sum(repeat * op.time_ns for repeat, op in kernels) / 1e9,
        "collectives": sum(repeat for repeat, op in ops if isinstance(op, Collective)),
    }


def _mix_values(mix: Mix, document: Document) -> dict[str, dict[str, str]]:
    """A job's keys, and then those of its workload, as `--set` takes them."""
    values = _values(mix.model_copy(update={"jobs": ()}), document)
    for number, (job, own) in enumerate(zip(mix.jobs, document.parts, strict=True)):
        texts = {"workload": job.workload.name, "gpus": job.gpus and format_runs(job.gpus), "placement": job.placement}
        texts |= {"start": format_time(job.start_ps), "class": job.traffic_class}
        rows = {
            key: {"value": text, "place": document.places.get(("jobs", number, key), "default"), "source": ""}
            for key, text in texts.items()
            if text
        }
        rows |= {key: row for key, row in _values(job.workload, own).items() if key != "name"}
        values |= {f"jobs.{job.name}.{key}": row for key, row in rows.items()}
    return values


def _inspect_workload(source: Source, overrides: Overrides) -> Inspection:
    workload, document = load_workload(source, overrides)
    if isinstance(workload, Mix):
        return Inspection(workload.name, "workload", _mix_values(workload, document), {}, [])
    values = _values(workload, document)
    if not isinstance(workload, Replay):
        return Inspection(workload.name, "workload", values, {}, [])
    trace = load_trace(workload.trace)
    return Inspection(workload.name, "workload", values, {"trace": _summarise_trace(trace)}, trace.source.assumed)


def _inspect_model(source: str | Path) -> Inspection:
    model = load_model(source)
    counts = {"parameters": model.parameters, "active_parameters": model.active_parameters}
    shard = Shard(model)
    counts["bf16_cache_bytes_per_token"] = round(shard.token_bytes())
    counts["state_bytes"] = shard.state_bytes()
    is_config = presets.find("model", source).suffix.lower() == ".json"
    values = _rows_of(flatten(model)) if is_config else _values(model, resolve("model", source))
    return Inspection(model.name, "model", values, {"size": counts}, [])


def _inspect_part(kind: str, source: Source, overrides: Overrides) -> Inspection:
    document = resolve(kind, source)
    for key, value in overrides.items():
        override(document, key, value)
    # An engine's preset also names the workload's default library, which is no key of the engine itself.
    library = document.data.pop("library", None) if kind == "engine" else None
    title = document.data.pop("name") if kind == "network" else document.data["name"]
    if kind == "network":
        fill_part(document, ("framing",), DEFAULT_FRAMING)
    part = validate(FILES[kind][0], document)
    summary: dict[str, Any] = {"defaults": {"library": library.get("name", "")}} if isinstance(library, dict) else {}
    if isinstance(part, Framing):
        endpoints = {access: Endpoint.model_validate({"access": access}) for access in ("dma", "store")}
        summary = {access: {"payload_share": _payload_shares(part, end)} for access, end in endpoints.items()}
    return Inspection(title, kind, _values(part, document), summary, [])


def _kind_by_keys(data: Mapping[str, Any], folder: Path, depth: int = 0) -> str:
    """The kind of file that knows most of these keys. Among equals, that of the file which it extends."""
    known = {kind: set().union(*map(keys_of, models)) for kind, models in (FILES | {"model": [Model]}).items()}
    parent, inherited = str(data.get("extends")), None
    if is_file(path := folder / home_expanded(parent)) and depth < MAX_EXTENDS:
        if peer_topology(path):
            return "topology"
        inherited = _kind_by_keys(read_document(path).data, path.parent, depth + 1)
    related = [kind for kind in known if kind == inherited or parent.lower() in presets.preset_names(kind)]
    return max(related or known, key=lambda kind: len(known[kind] & data.keys()))


def _kind_of(name: Source) -> tuple[str, Source]:
    """`name` is a mapping, a path, a preset, or `kind:preset` where two kinds share a name."""
    if isinstance(name, Mapping):
        return _kind_by_keys(name, Path()), name
    kind, _, rest = str(name).partition(":")
    if kind in presets.FOLDERS and rest:
        return kind, rest
    path = home_expanded(str(name))
    names = {preset: kind for kind in reversed(presets.FOLDERS) for preset in presets.preset_names(kind)}
    if str(name).lower() in names and not is_file(path):
        return names[str(name).lower()], name
    if found := recognise(path):
        return "workload" if found in ("trace", "profile") else found, name
    if peer_topology(path):
        return "topology", name
    refuse_known_format(path)
    if is_file(path) or path.suffix in (".yaml", ".yml", ".json"):
        return _kind_by_keys(read_document(path).data, path.parent), name
    raise InputError(f"no file or preset is named '{name}'; {suggest(name, names)}")


def is_result(name: str) -> bool:
    return recognise(home_expanded(name)) == "result" and _kind_of(name)[0] == "result"


def inspect(name: Source, overrides: Overrides) -> Inspection:
    kind, source = _kind_of(name)
    if kind == "topology":
        return _inspect_topology(source, overrides)
    if kind == "workload":
        return _inspect_workload(source, overrides)
    if kind in FILES:
        return _inspect_part(kind, source, overrides)
    if overrides or isinstance(source, Mapping):
        raise InputError(f"a {kind} is shown as it is; name its preset or file, without --set")
    if kind == "result":
        raise InputError(f"{name}: this is a saved result; open it with fabricsim.load")
    return _inspect_model(source) if kind == "model" else _inspect_calibration(source)
